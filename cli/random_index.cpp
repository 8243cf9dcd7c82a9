#include "random_index.h"

#include <algorithm>
#include <numeric>

#include "bench.h"
#include "support.h"

namespace packdot::cli {

int64_t IndexShape::pages() const {
  int64_t count = 0;
  for (const int length : lengths) count += ceil_div(length, kBlockTokens);
  return count;
}

int64_t IndexShape::key_bytes() const {
  return pages() * key_heads * kBlockTokens * (kIndexBytes + scales_per_vector(format.elements));
}

RandomIndex::RandomIndex(const Device& device, const IndexShape& shape, uint64_t seed)
    : random_(seed) {
  const int64_t rows = shape.pages() * shape.key_heads * kBlockTokens;
  check(std::max(rows, shape.tokens()) <= INT32_MAX,
        "{} queries on {} index keys are above the limit of {} of each", shape.tokens(), rows,
        INT32_MAX);
  std::vector<int32_t> query_starts = {0};
  std::vector<int32_t> key_starts = {0};
  std::vector<int32_t> page_starts = {0};
  for (const int length : shape.lengths) {
    query_starts.push_back(query_starts.back() + shape.queries);
    key_starts.push_back(key_starts.back() + length);
    page_starts.push_back(page_starts.back() + static_cast<int>(ceil_div(length, kBlockTokens)));
  }
  std::vector<int32_t> pages(shape.pages());
  std::iota(pages.begin(), pages.end(), 0);
  if (shape.shuffled) std::ranges::shuffle(pages, random_);

  const auto list = [&](const auto& values) { return keep(upload_indices(device, values)); };
  const int64_t blocks = ceil_div(std::ranges::max(shape.lengths), kBlockTokens);
  op_ = {.format = shape.format,
         .query_starts = list(query_starts),
         .ragged = {list(key_starts), list(page_starts), list(pages)},
         .y = keep(device.allocate(DType::F32, shape.heads * blocks, shape.tokens())),
         .causal = true};
  op_.q = vectors(device, shape.tokens(), shape.heads);
  op_.index = {vectors(device, rows, 1), shape.key_heads};
}

IndexVectors RandomIndex::vectors(const Device& device, int64_t rows, int64_t heads) {
  const auto bytes = [&](int64_t lines, int64_t cols, int least, int most) {
    const Tensor tensor = keep(device.allocate(DType::U8, lines, cols));
    std::vector<uint64_t> words(ceil_div(lines * cols, 8));
    std::ranges::generate(words, std::ref(random_));
    const std::span values(reinterpret_cast<uint8_t*>(words.data()), lines * cols);
    for (uint8_t& value : values) value = least + value * (most - least + 1) / 256;
    device.upload(tensor, std::as_bytes(values));
    return tensor;
  };
  // Scales that are drawn alike need no reordering.
  const ScalesShape scales = scales_shape(op_.format, rows, heads);
  const bool mxfp4 = op_.format.elements == Fp4Format::Mxfp4;
  return {bytes(rows, heads * kIndexBytes, 0, 255),
          bytes(scales.rows, scales.cols, mxfp4 ? 122 : 16, mxfp4 ? 132 : 88)};
}

}  // namespace packdot::cli
