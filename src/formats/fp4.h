// The numbers of index vectors: E2M1 elements in groups, each with an E8M0 or E4M3 scale.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/scales.h"
#include "packdot/indexer.h"

namespace packdot {

/// Elements that share a scale.
constexpr int group_size(Fp4Format format) { return kIndexSize / scales_per_vector(format); }

inline float e4m3_value(std::byte byte) {
  const auto bits = std::to_integer<uint32_t>(byte);
  if ((bits & 0x7FU) == 0x7F) return NAN;
  return ue4m3_scale(bits) * (bits < 0x80 ? 2.0F : -2.0F);
}

/// Half of a scale, which goes with the doubled levels of kFp4Levels.
inline float half_scale(Fp4Format format, std::byte byte) {
  if (format == Fp4Format::Nvfp4) return e4m3_value(byte) / 2;
  return byte == std::byte{0xFF} ? NAN : e8m0_scale(std::to_integer<uint32_t>(byte));
}

/// Twice element `index` of an array of E2M1 codes.
inline int8_t fp4_level(const std::byte* codes, int64_t index) {
  return kFp4Levels[std::to_integer<int>(codes[index / 2] >> 4 * (index % 2)) & 15];
}

/// Writes kIndexBytes of codes and scales_per_vector(format) scales. Only nvfp4 has a tensor scale.
void quantize_fp4(Fp4Format format, std::span<const float, kIndexSize> values, float tensor_scale,
                  std::byte* codes, std::byte* scales);

}  // namespace packdot
