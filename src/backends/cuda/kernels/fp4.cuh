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

/// 2^exponent, twice.
constexpr uint32_t power_bf16x2(int exponent) { return (127 + exponent) * 0x00800080; }

PACKDOT_DEVICE uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  return fma_bf16x2(a, b, 0x80008000);
}

/// Two of eight E4M3 bytes, times 2^-120. Each is widened with its sign, which the shift then
/// leaves in bit 15.
PACKDOT_DEVICE uint32_t spread_e4m3(uint32_t low, uint32_t high, int first, int second) {
  return permute(low, high, 0x8080 + first * 0x11 + second * 0x1100) << 4 & 0x87F087F0;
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
      if constexpr (kMx && !Moderate) pair = multiply_bf16x2(pair, power_bf16x2(124));
      pairs[i] = multiply_bf16x2(pair, broadcast_half(both, kMx ? 0 : i / 8));
    }
  }

 private:
  /// The scales as bf16, raised to make up for most of the codes' 2^-126.
  PACKDOT_DEVICE uint32_t factors(bool moderate) const {
    if constexpr (kMx) return moderate ? (scales + 102) << 7 : max(uint32_t{scales} << 7, 0x40U);
    return multiply_bf16x2(multiply_bf16x2(spread_e4m3(scales, 0, 0, 1), power_bf16x2(120)),
                           power_bf16x2(118));
  }
};

/// A quarter of a query, which may be FP8. Either kind decodes to the same order and gain.
template <Fp4Format Format>
struct QueryQuarter {
  using Fp4 = IndexQuarter<Format>;

  Fp4 own;
  uint4 more_codes;  ///< of FP8
  bool fp8;

  PACKDOT_DEVICE void decode(uint32_t (&pairs)[Fp4::kPairs]) const {
    if (!fp8) return own.decode(pairs);
    const uint4 &a = own.codes, &b = more_codes;
    const uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    constexpr float kFactor = 0x1p120F / Fp4::gain(false);
#pragma unroll
    for (int i = 0; i < Fp4::kPairs; ++i) {
      pairs[i] =
          multiply_bf16x2(spread_e4m3(words[i / 4 * 2], words[i / 4 * 2 + 1], i % 4, 4 + i % 4),
                          pack_bf16x2(kFactor, kFactor));
    }
  }
};

}  // namespace packdot::cuda
