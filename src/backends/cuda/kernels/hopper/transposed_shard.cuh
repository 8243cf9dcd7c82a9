// Instantiates Hopper's transposed product for some of the schemes.
#pragma once

#include "backends/cuda/kernels/hopper/transposed_gemm.cuh"
#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {

template <>
struct Instances<TransposedGemmKernels> {
  template <SchemeId Id>
  static TransposedGemmKernels of() {
    if constexpr (TransposedGemmPlan(Id).fits()) {
      return {.gemm = make_kernel<TransposedGemmArgs>(transposed_gemm<Id>, "transposed_gemm")};
    } else {
      return {};
    }
  }
};

}  // namespace packdot::cuda
