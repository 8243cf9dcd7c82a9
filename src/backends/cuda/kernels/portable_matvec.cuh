// RangeMatvecBlock on cp.async.
#pragma once

#include "backends/cuda/kernels/half_units.cuh"
#include "backends/cuda/kernels/integer_units.cuh"
#include "backends/cuda/kernels/range_matvec.cuh"

namespace packdot::cuda {

template <class Units>
struct AsyncCopier {
  struct Shared {};
  static constexpr bool kStartsEarly = false;

  const MatvecArgs& args;
  Shared& shared;

  PACKDOT_DEVICE void open() const {}
  PACKDOT_DEVICE void request(std::byte* to, const std::byte* tile, int col, int /*stage*/) const {
    request_tile<Units::kId, Units::plan().unit.cols, kWarp>(to, args.weights, tile, col,
                                                             threadIdx.x % kWarp);
  }
  PACKDOT_DEVICE void commit() const { commit_copies(); }
  PACKDOT_DEVICE void await(const RingCursor&) const {
    wait_for_copies<RangePlan::kMostAsyncStages - 1>(args.stages - 1);
    __syncwarp();
  }
};

template <class Units>
__global__ void __launch_bounds__(RangePlan::kWarps* kWarp, 1)
    range_matvec(const __grid_constant__ MatvecArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  RangeMatvecBlock<Units, AsyncCopier<Units>>(args, shared).run();
}

}  // namespace packdot::cuda
