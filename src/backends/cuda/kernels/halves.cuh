// Arithmetic on pairs of f16.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"

namespace packdot::cuda {

/// 2^exponent, twice.
constexpr uint32_t power_f16x2(int exponent) { return (15 + exponent) * 0x04000400; }
inline constexpr uint32_t kNegativeF16x2 = 0x80008000;

PACKDOT_DEVICE uint32_t join_halves(uint16_t low, uint16_t high) {
  uint32_t out;
  asm("mov.b32 %0, {%1, %2};" : "=r"(out) : "h"(low), "h"(high));
  return out;
}

PACKDOT_DEVICE uint32_t add_f16x2(uint32_t a, uint32_t b) {
  uint32_t out;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

PACKDOT_DEVICE uint32_t subtract_f16x2(uint32_t a, uint32_t b) {
  uint32_t out;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

PACKDOT_DEVICE uint32_t multiply_f16x2(uint32_t a, uint32_t b) {
  uint32_t out;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

PACKDOT_DEVICE uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t out;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  return out;
}

/// Keeps each half within ±`limit`. NaN stays NaN.
PACKDOT_DEVICE uint32_t clamp_f16x2(uint32_t pair, uint32_t limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(limit));
#else
  asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(limit));
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(limit | kNegativeF16x2));
#endif
  return pair;
}

/// The two low halves, or the two high ones.
PACKDOT_DEVICE uint32_t pair_up(uint32_t a, uint32_t b, int index) {
  return permute(a, b, index == 0 ? 0x5410 : 0x7632);
}

}  // namespace packdot::cuda
