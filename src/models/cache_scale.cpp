#include "models/cache_scale.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "formats/quantizers.h"

namespace packdot {

float typical_output(const PackedMatrix& weights, std::span<const float> norm,
                     std::span<const float> bias) {
  const int64_t samples = std::min<int64_t>(weights.rows, 16);
  std::vector<float> row(weights.cols);
  double largest = largest_magnitude(bias);
  for (int64_t i = 0; i < samples; ++i) {
    dequantize_row(weights, i * weights.rows / samples, row);
    double squares = 0;
    for (size_t k = 0; k < row.size(); ++k) squares += std::pow(double{row[k]} * norm[k], 2);
    largest = std::max(largest, std::sqrt(squares));
  }
  return static_cast<float>(largest);
}

float cache_scale(float typical) {
  // This leaves a factor of 32 for outliers, and all of f16's bits to values a sixteenth as large.
  const bool fits = typical >= 0x1p-10F && typical <= 0x1p11F;
  return fits || !std::isnormal(typical) ? 1 : std::exp2(-std::round(std::log2(typical)));
}

}  // namespace packdot
