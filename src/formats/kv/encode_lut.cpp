// Lloyd's algorithm in one dimension. On sorted values with running sums, a step costs one binary
// search for each level.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "formats/kv/constants.h"
#include "formats/kv/encoders.h"

namespace packdot::kv {
namespace {

/// Ordered as the floats are.
uint32_t sort_key(float value) {
  const auto bits = std::bit_cast<int32_t>(value);
  return bits ^ (bits >> 31 | INT32_MIN);
}

/// Several times as fast as std::sort on the few thousand values of a table.
void radix_sort(std::vector<float>& values, std::vector<float>& spare) {
  std::array<std::array<uint32_t, 256>, 4> starts = {};
  for (const float value : values) {
    for (int digit = 0; digit < 4; ++digit) ++starts[digit][sort_key(value) >> 8 * digit & 255];
  }
  spare.resize(values.size());
  for (int digit = 0; digit < 4; ++digit) {
    auto& next = starts[digit];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
    for (const float value : values) spare[next[sort_key(value) >> 8 * digit & 255]++] = value;
    values.swap(spare);
  }
}

float midpoint(std::span<const float> levels, size_t low) {
  return (levels[low] + levels[low + 1]) / 2;
}

/// Keeps its buffers from one table to the next.
class TableFitter {
 public:
  explicit TableFitter(const Fitting& fitting) : fitting_(fitting) {}

  /// Overwrites `values`. The result has a code for each, and lasts until the next call.
  std::span<const int> fit(std::span<float> values, std::span<float> levels) {
    if (fitting_.tanh_strength > 0) squash(values);
    sorted_.assign(values.begin(), values.end());
    radix_sort(sorted_, spare_);
    sums_.resize(values.size() + 1);
    std::inclusive_scan(sorted_.begin(), sorted_.end(), sums_.begin() + 1, std::plus(), 0.0);
    start_at_quantiles(levels);
    for (int step = 0; step < fitting_.refine_steps; ++step) {
      if (refine(levels) <= kSettledMove) break;
    }
    assign(values, levels);
    if (fitting_.tanh_strength > 0) {
      for (float& level : levels) {
        level = std::atanh(std::clamp(level, -0.999F, 0.999F)) * width_ + center_;
      }
    }
    return codes_;
  }

 private:
  void squash(std::span<float> values) {
    const auto count = static_cast<double>(values.size());
    center_ = static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0) / count);
    double squares = 0;
    for (const double value : values) squares += (value - center_) * (value - center_);
    const auto deviation = static_cast<float>(std::sqrt(squares / count));
    width_ = (deviation < 1e-6F ? 1 : deviation) * fitting_.tanh_strength;
    for (float& value : values) value = std::tanh((value - center_) / width_);
  }

  void start_at_quantiles(std::span<float> levels) const {
    const size_t last = sorted_.size() - 1;
    const size_t steps = levels.size() - 1;
    for (size_t j = 0; j <= steps; ++j) {
      const size_t below = j * last / steps;
      const double share = static_cast<double>(j * last % steps) / static_cast<double>(steps);
      levels[j] = static_cast<float>(
          std::lerp(double{sorted_[below]}, double{sorted_[std::min(below + 1, last)]}, share));
    }
  }

  /// Returns the largest move.
  float refine(std::span<float> levels) const {
    float moved = 0;
    size_t first = 0;
    for (size_t j = 0; j < levels.size(); ++j) {
      const size_t end =
          j + 1 == levels.size()
              ? sorted_.size()
              : std::ranges::upper_bound(sorted_, midpoint(levels, j)) - sorted_.begin();
      if (end <= first) continue;
      const double mean = (sums_[end] - sums_[first]) / static_cast<double>(end - first);
      // The difference of two large sums could put the mean of tiny values out of order.
      const float level = std::clamp(static_cast<float>(mean), sorted_[first], sorted_[end - 1]);
      moved = std::max(moved, std::abs(level - levels[j]));
      levels[j] = level;
      first = end;
    }
    return moved;
  }

  void assign(std::span<const float> values, std::span<const float> levels) {
    codes_.assign(values.size(), 0);
    for (size_t j = 0; j + 1 < levels.size(); ++j) {
      const float border = midpoint(levels, j);
      for (size_t i = 0; i < values.size(); ++i) codes_[i] += values[i] > border ? 1 : 0;
    }
  }

  const Fitting& fitting_;
  float center_ = 0;
  float width_ = 1;
  std::vector<float> sorted_;
  std::vector<float> spare_;
  std::vector<double> sums_;  ///< of the first i sorted values
  std::vector<int> codes_;
};

}  // namespace

void encode_lut(std::span<float> matrix, const Fitting& fitting, PageWriter& page) {
  const PageLayout& layout = page.layout();
  const size_t size = layout.format.group;
  const size_t width = layout.padded_cols();
  const size_t entries = size_t{1} << layout.format.bits;
  std::vector<float> tables(entries * layout.groups * layout.format.segments);
  std::vector<uint8_t> codes(matrix.size());
  std::vector<float> pool;
  TableFitter fitter(fitting);
  for (int part = 0; part < layout.groups * layout.format.segments; ++part) {
    const int segment = part % layout.format.segments;
    const size_t first =
        layout.segment_start(segment) * width + part / layout.format.segments * size;
    const size_t end = layout.segment_start(segment + 1) * width;
    pool.clear();
    for (size_t at = first; at < end; at += width) {
      pool.insert(pool.end(), &matrix[at], &matrix[at] + size);
    }
    const auto levels = std::span(tables).subspan(part * entries, entries);
    std::span<const int> fitted = fitter.fit(pool, levels);
    for (size_t at = first; at < end; at += width, fitted = fitted.subspan(size)) {
      std::ranges::copy(fitted.first(size), &codes[at]);
      if (fitting.unrounded.empty()) continue;
      for (size_t i = 0; i < size; ++i) fitting.unrounded[at + i] = levels[fitted[i]];
    }
  }
  page.put_codes(codes);
  page.put_halves(Array::Codebooks, tables);
}

}  // namespace packdot::kv
