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
    return {matvecs<Id>(std::make_index_sequence<kMatvecTokens.size()>()),
            gemms<Id>(std::make_index_sequence<kGemmShapes.size()>())};
  }

  template <SchemeId Id, size_t... Sizes>
  static auto matvecs(std::index_sequence<Sizes...>) {
    return std::array{make_kernel<MatvecArgs>(matvec<Id, kMatvecTokens[Sizes]>, "matvec")...};
  }

  template <SchemeId Id, size_t... Shapes>
  static auto gemms(std::index_sequence<Shapes...>) {
    return std::array{gemm_if_any<Id, Shapes>()...};
  }

  template <SchemeId Id, size_t Shape>
  static Kernel<GemmArgs> gemm_if_any() {
    if constexpr (has_gemm(Id, kGemmShapes[Shape])) {
      return make_kernel<GemmArgs>(gemm<Id, Shape>, "gemm");
    } else {
      return {};
    }
  }
};

}  // namespace packdot::cuda
