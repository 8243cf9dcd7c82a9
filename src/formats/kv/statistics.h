// Summaries of a page's channels, by which pages are ranked without being read.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/floats.h"
#include "formats/kv/layout.h"

namespace packdot::kv {

inline constexpr int kMostSketchRows = 4;

/// Where a part starts when `count` things are split into `parts` runs, the longer ones first.
constexpr int split_start(int count, int parts, int part) {
  return part * (count / parts) + std::min(part, count % parts);
}

/// Rows of head_size numbers: the least, the greatest, the mean, and then the sketch.
struct Statistics {
  static constexpr int kMin = 0;
  static constexpr int kMax = 1;
  static constexpr int kMean = 2;
  static constexpr int kSketch = 3;

  DType type = DType::F16;
  int64_t cols = 0;
  std::vector<std::byte> bytes;

  float at(int row, int64_t col) const { return load_float(bytes.data(), type, row * cols + col); }
};

inline int sketch_rows(const PageLayout& layout) {
  return std::min(kMostSketchRows, layout.tokens);
}

/// The rows of Statistics for `values`, which are [tokens, head_size].
std::vector<float> summarize(const PageLayout& layout, std::span<const float> values);
/// The same for the decoded page, of which only one row exists at a time.
std::vector<float> summarize(const PageView& page);

}  // namespace packdot::kv
