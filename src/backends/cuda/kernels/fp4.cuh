// Decodes E2M1 codes to bf16, exactly. A code's three low bits are those of a float already: put
// at the bottom of a wider exponent, they keep even their subnormal.
#pragma once

#include <type_traits>

#include "backends/cuda/kernels/ptx.cuh"
#include "packdot/indexer.h"

namespace packdot::cuda {

/// The codes at `bit` of each half of a word, times 2^-126. One product copies the magnitude to
/// bit 6 and the sign to bit 15.
PACKDOT_DEVICE uint32_t spread_e2m1(uint32_t word, int bit) {
  return (word >> (bit / 8 * 8) & 0x000F000F << bit % 8) * (0x1040 >> bit % 8) & 0x81C081C0;
}

/// A lane's quarter of an index vector: 32 codes, and their one or two scales.
template <Fp4Format Format>
struct IndexQuarter {
  static constexpr bool kMx = Format == Fp4Format::Mxfp4;
  static constexpr int kPairs = kIndexSize / 8;
  /// One product decodes a pair of codes, if E8M0 scales are *moderate*: within these bytes. With
  /// two products, every scale is exact.
  static constexpr uint32_t kLeastModerate = 19, kMostModerate = 152;
  using Scales = std::conditional_t<kMx, uint8_t, uint16_t>;

  /// What brings decoded values to their true size.
  static constexpr float gain(bool moderate) { return !kMx ? 0x1p8F : moderate ? 0x1p24F : 4.0F; }

  uint4 codes;
  Scales scales;

  /// The order of the elements is the same for queries and keys, which is all that matters.
  template <bool Moderate = false>
  PACKDOT_DEVICE void decode(uint32_t (&pairs)[kPairs]) const {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    const uint32_t both = factors(Moderate);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      uint32_t pair = spread_e2m1(words[i / 4], i % 4 * 4);
      if constexpr (kMx && !Moderate) pair = multiply(pair, power(124));
      pairs[i] = multiply(pair, broadcast_half(both, kMx ? 0 : i / 8));
    }
  }

 private:
  static constexpr uint32_t power(int exponent) { return (127 + exponent) * 0x00800080; }

  static PACKDOT_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    return fma_bf16x2(a, b, 0x80008000);
  }

  /// The scales as bf16, raised to make up for most of the codes' 2^-126.
  PACKDOT_DEVICE uint32_t factors(bool moderate) const {
    if constexpr (kMx) return moderate ? (scales + 102) << 7 : max(uint32_t{scales} << 7, 0x40U);
    // Each byte is widened with its sign, which the shift then leaves in bit 15.
    const uint32_t tiny = permute(scales, 0, 0x9180) << 4 & 0x87F087F0;
    return multiply(multiply(tiny, power(120)), power(118));
  }
};

}  // namespace packdot::cuda
