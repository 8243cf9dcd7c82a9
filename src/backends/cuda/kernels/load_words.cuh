#pragma once

#include "backends/cuda/kernels/ptx.cuh"

namespace packdot::cuda {

/// Reads `Words` words with one instruction.
template <int Words>
PACKDOT_DEVICE void load_words(uint32_t* out, const std::byte* from) {
  if constexpr (Words == 4) {
    const uint4 v = *reinterpret_cast<const uint4*>(from);
    out[0] = v.x, out[1] = v.y, out[2] = v.z, out[3] = v.w;
  } else if constexpr (Words == 2) {
    const uint2 v = *reinterpret_cast<const uint2*>(from);
    out[0] = v.x, out[1] = v.y;
  } else {
    out[0] = *reinterpret_cast<const uint32_t*>(from);
  }
}

}  // namespace packdot::cuda
