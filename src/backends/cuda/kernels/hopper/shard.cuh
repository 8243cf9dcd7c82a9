// Instantiates Hopper's kernels for some of the schemes.
#pragma once

#include "backends/cuda/kernels/hopper/gemm.cuh"
#include "backends/cuda/kernels/hopper/matvec.cuh"
#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {

template <>
struct Instances<HopperKernels> {
  template <SchemeId Id>
  static HopperKernels of() {
    HopperKernels kernels = {matvecs<Id>(std::make_index_sequence<kMatvecTokens.size()>())};
    if constexpr (has_gemm(Id))
      kernels.gemm = gemms<Id>(std::make_index_sequence<kGemmShapes.size()>());
    return kernels;
  }

  template <SchemeId Id, size_t... Sizes>
  static auto matvecs(std::index_sequence<Sizes...>) {
    return std::array{make_kernel<MatvecArgs>(matvec<Id, kMatvecTokens[Sizes]>, "matvec")...};
  }

  template <SchemeId Id, size_t... Shapes>
  static auto gemms(std::index_sequence<Shapes...>) {
    return std::array{make_kernel<GemmArgs>(gemm<Id, Shapes>, "gemm")...};
  }
};

}  // namespace packdot::cuda
