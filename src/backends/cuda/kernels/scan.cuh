#pragma once

#include "backends/cuda/kernels/elements.cuh"

namespace packdot::cuda {

/// Ordered as the values are, unless one is NaN. Adding zero makes -0 equal to +0.
PACKDOT_DEVICE uint32_t rank_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits & 0x80000000 ? ~bits : bits | 0x80000000;
}

template <class T>
struct Scanned {
  T before;  ///< the sum over the threads before this one
  T all;
};

/// The sum over the lanes up to this one.
template <class T>
PACKDOT_DEVICE T scan_lanes(T value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarp >= step) value += earlier;
  }
  return value;
}

/// Every thread of the block calls it, with a barrier between two calls. `of_warp` is scratch in
/// shared memory.
template <class T>
PACKDOT_DEVICE Scanned<T> scan_block(T value, T (&of_warp)[kWarp]) {
  const unsigned lane = threadIdx.x % kWarp;
  const T through = scan_lanes(value);
  if (lane == kWarp - 1) of_warp[threadIdx.x / kWarp] = through;
  __syncthreads();
  const auto first_warps = [&](unsigned count) {
    return reduce_lanes(lane < count ? of_warp[lane] : T{}, [](T a, T b) { return a + b; });
  };
  return {first_warps(threadIdx.x / kWarp) + through - value, first_warps(blockDim.x / kWarp)};
}

template <class T>
PACKDOT_DEVICE Scanned<T> scan_block(T value) {
  __shared__ T of_warp[kWarp];
  return scan_block(value, of_warp);
}

}  // namespace packdot::cuda
