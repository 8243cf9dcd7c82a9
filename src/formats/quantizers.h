// The quantisers. Each serves every format that unpacks to its schemes.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "core/check.h"
#include "core/floats.h"
#include "formats/codec.h"

namespace packdot {

// These round by a fixed rule, which gives ggml's bytes for the formats that it has.
Quantizer round_dense, round_centered, round_min_max, round_zero_point, round_symmetric, round_q8_k,
    round_sign, round_fp4, round_e4m3, round_rows;

// These search for the scales with the least weighted error.
Quantizer search_linear, search_min_max, search_nonlinear;

/// The scale of the given kind that is nearest to `value` (E8M0: the next below), as stored.
uint32_t scale_bits(ScaleKind kind, float value);

/// The sub-scale of the largest magnitude that files of a scheme with super-groups can hold. Where
/// it is positive, none is negative, and sub-offsets have the same range.
int extreme_sub_scale(SchemeId scheme);

inline uint16_t checked_f16(float value) {
  const uint16_t half = f32_to_f16(value);
  check((half & 0x7C00) != 0x7C00, "the weights are too large: {} does not fit in f16", value);
  return half;
}

/// 1 / value, or 0 where that is not finite.
inline float reciprocal(float value) {
  const float result = 1.0F / value;
  return std::isfinite(result) ? result : 0.0F;
}

/// Rounds a float or a vector of them, below 2^22 in magnitude, to nearest even.
template <class T>
T round_even(T value) {
  constexpr float kNoFraction = 0x1.8p23F;
  return (value + kNoFraction) - kNoFraction;
}

/// NaN counts as largest.
inline float largest_magnitude(std::span<const float> values) {
  // Magnitudes are ordered like their bits, and a maximum of integers can be vectorised.
  int32_t most = 0;
  for (const float value : values) most = std::max(most, std::bit_cast<int32_t>(value) & INT32_MAX);
  return std::bit_cast<float>(most);
}

/// The first value of the largest magnitude, or +0.
inline float peak_of(std::span<const float> values) {
  const float most = largest_magnitude(values);
  if (most == 0.0F) return 0.0F;
  return *std::ranges::find_if(values, [&](float value) { return std::abs(value) == most; });
}

struct Range {
  float low;
  float high;
};

inline Range range_of(std::span<const float> values) {
  Range range{values[0], values[0]};
  for (const float value : values)
    range = {std::min(range.low, value), std::max(range.high, value)};
  return range;
}

}  // namespace packdot
