#pragma once

#include "backends/cuda/kernels/halves.cuh"

namespace packdot::cuda {

/// The nibbles at these bits, 0 or 4, of a word's halves, as f16 times 2^Exponent. Each stays where
/// it is, under the exponent of 1024, and one exact multiply-add takes away that and its shift.
template <int Low, int High, int Exponent = 0>
PACKDOT_DEVICE uint32_t nibble_pair(uint32_t word) {
  const auto both = [](uint32_t low, uint32_t high) { return low & 0xFFFF | high << 16; };
  const auto powers = [&](int base) {
    return both(power_f16x2(base - Low), power_f16x2(base - High));
  };
  const uint32_t raised = mask_xor(word, both(15 << Low, 15 << High), power_f16x2(10));
  return fma_f16x2(raised, powers(Exponent), powers(Exponent + 10) | kNegativeF16x2);
}

}  // namespace packdot::cuda
