// Instantiates Hopper's matvec for some of the schemes.
#pragma once

#include "backends/cuda/kernels/hopper/grouped_matvec.cuh"
#include "backends/cuda/kernels/hopper/matvec.cuh"
#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {

template <>
struct Instances<MatvecKernels> {
  template <SchemeId Id>
  static MatvecKernels of() {
    return {matvecs<Id>(std::make_index_sequence<kMatvecTokens.size()>()),
            make_kernel<GroupedMatvecArgs>(grouped_matvec<Id>, "grouped_matvec")};
  }

  template <SchemeId Id, size_t... Sizes>
  static auto matvecs(std::index_sequence<Sizes...>) {
    return std::array{make_kernel<MatvecArgs>(matvec<Id, kMatvecTokens[Sizes]>, "matvec")...};
  }
};

}  // namespace packdot::cuda
