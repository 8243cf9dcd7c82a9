// The modes with a scale for each group. The order of their operations decides the bytes.
#include <algorithm>
#include <array>
#include <cmath>

#include "formats/kv/constants.h"
#include "formats/kv/encoders.h"
#include "formats/kv/transforms.h"
#include "formats/quantizers.h"

namespace packdot::kv {
namespace {

// A compiler may not reorder a reduction of floats, so these two name their lanes.
using Lanes [[gnu::vector_size(16)]] = float;
constexpr size_t kLanes = 4;

Range extremes(std::span<const float> values) {
  Lanes low = {values[0], values[0], values[0], values[0]};
  Lanes high = low;
  for (; values.size() >= kLanes; values = values.subspan(kLanes)) {
    const auto lanes = load_unaligned<Lanes>(values.data());
    low = lanes < low ? lanes : low;
    high = lanes > high ? lanes : high;
  }
  Range range = {std::min(std::min(low[0], low[1]), std::min(low[2], low[3])),
                 std::max(std::max(high[0], high[1]), std::max(high[2], high[3]))};
  for (const float value : values) {
    range = {std::min(range.low, value), std::max(range.high, value)};
  }
  return range;
}

float norm(std::span<const float> values) {
  Lanes sums = {};
  for (; values.size() >= kLanes; values = values.subspan(kLanes)) {
    const auto lanes = load_unaligned<Lanes>(values.data());
    sums += lanes * lanes;
  }
  float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (const float value : values) sum += value * value;
  return std::sqrt(sum);
}

}  // namespace

void encode_affine(std::span<float> matrix, PageWriter& page) {
  const PageFormat& format = page.layout().format;
  const size_t size = format.group;
  const int zero = page.layout().zero_code();
  const auto reach = static_cast<float>(format.symmetric ? zero : (1 << format.bits) - 1);
  std::vector<float> scales(matrix.size() / size);
  std::vector<float> lows(scales.size());
  for (size_t cell = 0; cell < scales.size(); ++cell) {
    const auto [low, high] = extremes(matrix.subspan(cell * size, size));
    lows[cell] = format.symmetric ? 0 : low;
    scales[cell] =
        std::max((format.symmetric ? std::max(-low, high) : high - low) / reach, kLeastScale);
  }
  std::vector<uint8_t> codes(matrix.size());
  for (size_t cell = 0; cell < scales.size(); ++cell) {
    // No quotient passes `reach` by more than a rounding error, so none needs clamping.
    std::ranges::transform(matrix.subspan(cell * size, size), &codes[cell * size],
                           [zero, low = lows[cell], scale = scales[cell]](float x) {
                             return static_cast<int>(round_even((x - low) / scale)) + zero;
                           });
  }
  page.put_codes(codes);
  page.put_halves(Array::Scales, scales);
  if (!format.symmetric) page.put_halves(Array::Bias, lows);
}

void encode_int8(std::span<float> matrix, PageWriter& page) {
  const size_t size = page.layout().cols;
  std::vector<float> scales(page.layout().rows);
  for (size_t row = 0; row < scales.size(); ++row) {
    const std::span<const float> values = matrix.subspan(row * size, size);
    scales[row] = std::max(largest_magnitude(values) / kInt8Reach, kLeastScale);
    const float stored = f16_to_f32(f32_to_f16(std::min(scales[row], kF16Max)));
    if (stored == 0) continue;
    std::ranges::transform(values, page[Array::Escape] + row * size, [=](float x) {
      const auto level = static_cast<int>(round_even(x / stored));
      return static_cast<std::byte>(std::clamp(level, -kInt8Reach, kInt8Reach));
    });
  }
  page.put_halves(Array::Scales, scales);
}

void encode_turbo3(std::span<float> matrix, const Fitting& fitting, PageWriter& page) {
  const size_t size = page.layout().format.group;
  const float gain = fitting.unit_gain ? 1 : std::sqrt(static_cast<float>(size));
  rotate(matrix, page.layout().format.group);
  std::vector<float> scales(matrix.size() / size);
  for (size_t cell = 0; cell < scales.size(); ++cell) {
    const std::span<float> values = matrix.subspan(cell * size, size);
    scales[cell] = norm(values);
    const float length = std::max(scales[cell], kLeastNorm);
    for (float& value : values) value = gain * value / length;
  }
  std::vector<uint8_t> codes(matrix.size());
  uint8_t* code = codes.data();
  for (float& value : matrix) {
    int above = 0;
    float level = kCentroids[0];
#pragma GCC unroll 7
    for (size_t i = 1; i < kCentroids.size(); ++i) {
      // Arithmetic on the outcome, unlike a choice, leaves the loop free of branches.
      const int passed = -static_cast<int>(value > (kCentroids[i - 1] + kCentroids[i]) / 2);
      above -= passed;
      level += std::bit_cast<float>(passed & std::bit_cast<int>(kCentroids[i] - kCentroids[i - 1]));
    }
    *code++ = above;
    value = level;
  }
  for (size_t cell = 0; cell < scales.size(); ++cell) {
    scales[cell] /= std::max(norm(matrix.subspan(cell * size, size)), kLeastNorm);
  }
  page.put_codes(codes);
  page.put_halves(Array::Scales, scales);
  page.put_halves(Array::Codebooks, kCentroids);
}

}  // namespace packdot::kv
