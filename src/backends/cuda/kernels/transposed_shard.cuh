// Instantiates the portable transposed product for some of the schemes.
#pragma once

#include "backends/cuda/kernels/shards.h"
#include "backends/cuda/kernels/transposed_matmul.cuh"

namespace packdot::cuda {

template <>
struct Instances<TransposedKernels> {
  template <SchemeId Id>
  static TransposedKernels of() {
    return {.matmul = make_kernel<TransposedArgs>(transposed_matmul<Id>, "transposed_matmul")};
  }
};

}  // namespace packdot::cuda
