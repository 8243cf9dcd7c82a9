// Sketch and project pages. They differ in where the basis comes from, and in whether they centre.
#include <algorithm>
#include <array>

#include "formats/kv/decode.h"
#include "formats/kv/encoders.h"
#include "formats/kv/svd.h"
#include "formats/kv/transforms.h"

namespace packdot::kv {
namespace {

/// Appends one group of one segment to `block`. Unless `mean` is empty, it receives the mean of
/// those rows, and they lose it.
void append_block(const PageLayout& layout, std::span<const float> matrix, int group, int segment,
                  std::span<float> mean, std::vector<float>& block) {
  const size_t size = layout.format.group;
  const size_t first = block.size();
  for (int row = layout.segment_start(segment); row < layout.segment_start(segment + 1); ++row) {
    const float* values = &matrix[(static_cast<size_t>(row) * layout.groups + group) * size];
    block.insert(block.end(), values, values + size);
  }
  std::ranges::fill(mean, 0);
  for (size_t at = first; at < block.size(); at += size) {
    for (size_t i = 0; i < mean.size(); ++i) mean[i] += block[at + i];
  }
  const size_t rows = (block.size() - first) / size;
  for (float& sum : mean) sum /= static_cast<float>(rows);
  for (size_t at = first; at < block.size(); at += size) {
    for (size_t i = 0; i < mean.size(); ++i) block[at + i] -= mean[i];
  }
}

/// Sums in several lanes, so that it is vectorised.
float dot(std::span<const float> a, const float* b) {
  std::array<float, 8> sums = {};
  for (; a.size() >= sums.size(); a = a.subspan(sums.size()), b += sums.size()) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += a[i] * b[i];
  }
  float sum =
      ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
  for (const float value : a) sum += value * *b++;
  return sum;
}

}  // namespace

void encode_low_rank(std::span<float> matrix, const Fitting& fitting, PageWriter& page) {
  const PageLayout& layout = page.layout();
  const PageFormat& format = layout.format;
  const size_t size = format.group;
  const size_t rank = format.rank;
  const int parts = layout.groups * format.segments;
  const bool learned = layout.has(Array::Basis);
  const bool center = fitting.center || format.mode == PageMode::Project;
  std::vector<float> coeffs(rank * layout.rows * layout.groups);
  std::vector<float> means(size * parts);
  std::vector<float> bases(rank * size * (learned ? parts : 1));
  if (layout.fixed_basis()) fixed_basis(format, bases);
  std::vector<float> block;
  for (int part = 0; part < parts; ++part) {
    const int group = part / format.segments;
    const int segment = part % format.segments;
    block.clear();
    append_block(layout, matrix, group, segment,
                 std::span(means).subspan(part * size, center ? size : 0), block);
    const auto basis = std::span(bases).subspan(learned ? part * rank * size : 0, rank * size);
    if (learned) leading_directions(block, size, basis);
    if (layout.shares_basis() && fitting.shared_basis != nullptr) {
      int64_t index = group * std::ssize(basis);
      for (float& element : basis) element = half_at(fitting.shared_basis, index++);
    }
    for (size_t at = 0, row = layout.segment_start(segment); at < block.size(); at += size, ++row) {
      for (size_t r = 0; r < rank; ++r) {
        coeffs[(row * layout.groups + group) * rank + r] =
            dot(basis.subspan(r * size, size), &block[at]);
      }
    }
  }
  page.put_halves(Array::Coeffs, coeffs);
  page.put_halves(Array::Mean, means);
  if (learned) page.put_halves(Array::Basis, bases);
}

std::vector<std::byte> fit_shared_basis(const PageLayout& layout, std::span<const float> values) {
  const size_t size = layout.format.group;
  const size_t page_values = static_cast<size_t>(layout.tokens) * layout.head_size;
  std::vector<std::vector<float>> blocks(layout.groups);
  std::vector<float> mean(size);
  for (size_t at = 0; at < values.size(); at += page_values) {
    const auto tokens = std::min(page_values, values.size() - at) / layout.head_size;
    const PageLayout page({layout.format, static_cast<int>(tokens), layout.head_size});
    const std::vector<float> matrix = stored_matrix(page, values.subspan(at));
    for (int group = 0; group < layout.groups; ++group) {
      append_block(page, matrix, group, 0, mean, blocks[group]);
    }
  }
  std::vector<float> basis(size * layout.format.rank);
  std::vector<std::byte> halves(2 * basis.size() * blocks.size());
  for (size_t group = 0; group < blocks.size(); ++group) {
    leading_directions(blocks[group], size, basis);
    store_halves(basis, &halves[2 * basis.size() * group]);
  }
  return halves;
}

}  // namespace packdot::kv
