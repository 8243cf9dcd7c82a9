#include "models/cache_scale.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/parallel.h"

namespace packdot {

std::vector<float> output_sizes(const PackedMatrix& weights, int64_t samples,
                                std::span<const float> norm, int threads) {
  constexpr int64_t kRowsAtOnce = 16;
  std::vector<float> sizes(std::min(weights.rows, samples));
  parallel_for(std::ssize(sizes), kRowsAtOnce, threads, [&](int64_t first, int64_t end) {
    std::vector<float> row(weights.cols);
    for (int64_t i = first; i < end; ++i) {
      dequantize_row(weights, i * weights.rows / std::ssize(sizes), row);
      for (size_t k = 0; k < norm.size(); ++k) row[k] *= norm[k];
      const double squares = std::transform_reduce(row.begin(), row.end(), 0.0, std::plus(),
                                                   [](double value) { return value * value; });
      sizes[i] = static_cast<float>(std::sqrt(squares));
    }
  });
  return sizes;
}

float cache_scale(std::vector<float> sizes) {
  // These leave a factor of 32 for outliers, and all of f16's bits to values a sixteenth as large.
  constexpr double kMost = 0x1p11;
  constexpr double kLeast = 0x1p-10;
  std::erase_if(sizes, [](float size) { return !std::isnormal(size); });
  if (sizes.empty()) return 1;
  for (float& size : sizes) size = std::abs(size);
  std::ranges::sort(sizes);
  const double median = sizes[sizes.size() / 2];
  const double largest = sizes.back();
  if (median >= kLeast && largest <= kMost) return 1;
  // Where both cannot fit, the largest gives way: overflow is an error, and underflow is silent.
  const double scale = std::max(std::min(1 / median, kMost / largest), kLeast / median);
  return static_cast<float>(std::exp2(std::round(std::log2(scale))));
}

}  // namespace packdot
