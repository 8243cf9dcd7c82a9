// The numbers of index vectors: E2M1 elements in groups, each with an E8M0 or E4M3 scale.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/scales.h"
#include "packdot/indexer.h"

namespace packdot {

inline constexpr float kLargestE2m1 = 6;
inline constexpr float kLargestE4m3 = 448;

/// Elements that share a scale.
constexpr int group_size(Fp4Format format) { return kIndexSize / scales_per_vector(format); }

constexpr float e4m3_value(std::byte byte) {
  const auto bits = std::to_integer<uint32_t>(byte);
  if ((bits & 0x7FU) == 0x7F) return NAN;
  return ue4m3_scale(bits) * (bits < 0x80 ? 2.0F : -2.0F);
}

/// Half of a scale, which goes with the doubled levels of kFp4Levels.
constexpr float half_scale(Fp4Format format, std::byte byte) {
  if (format == Fp4Format::Nvfp4) return e4m3_value(byte) / 2;
  return byte == std::byte{0xFF} ? NAN : e8m0_scale(std::to_integer<uint32_t>(byte));
}

/// Twice element `index` of an array of E2M1 codes.
inline int8_t fp4_level(const std::byte* codes, int64_t index) {
  return kFp4Levels[std::to_integer<int>(codes[index / 2] >> 4 * (index % 2)) & 15];
}

// Unlike the quantisers of weights, which follow ggml, these round ties to even and keep the sign
// of a zero. The order of their operations decides the bytes, so every back end calls them.

/// `value` is not negative.
constexpr uint32_t e4m3_code(float value) {
  if (!(value < kLargestE4m3)) return 0x7E;
  // Next to 2^14 the spacing of floats is that of the subnormals, so the sum does the rounding.
  if (value < 0x1p-6F) return std::bit_cast<uint32_t>(value + 0x1p14F) & 15U;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits - (120U << 23) + 0x7FFFFU + ((bits >> 20) & 1U)) >> 20;
}

struct GroupScale {
  std::byte code;
  float step;  ///< what an element of 1 stands for
};

/// For a group with this largest magnitude. The tensor scale of mxfp4 is 1.
constexpr GroupScale group_scale(Fp4Format format, float largest, float tensor_scale) {
  const auto code = static_cast<std::byte>(
      format == Fp4Format::Mxfp4 ? std::max(std::bit_cast<uint32_t>(largest) >> 23, 2U) - 2
                                 : e4m3_code(largest / kLargestE2m1 / tensor_scale));
  return {code, 2 * half_scale(format, code) * tensor_scale};
}

/// Counts the midpoints that the value has passed. It has no branch, so that it is vectorised.
constexpr uint32_t e2m1_code(float value, float step) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const float size = std::bit_cast<float>(bits & 0x7FFFFFFFU) / step;
  const auto past = [](bool condition) { return static_cast<uint32_t>(condition); };
  const uint32_t magnitude = past(size > 0.25F) + past(size >= 0.75F) + past(size > 1.25F) +
                             past(size >= 1.75F) + past(size > 2.5F) + past(size >= 3.5F) +
                             past(size > 5.0F);
  return step == 0 ? 0 : bits >> 31 << 3 | magnitude;
}

/// Writes kIndexBytes of codes and scales_per_vector(format) scales. Only nvfp4 has a tensor scale.
void quantize_fp4(Fp4Format format, std::span<const float, kIndexSize> values, float tensor_scale,
                  std::byte* codes, std::byte* scales);

}  // namespace packdot
