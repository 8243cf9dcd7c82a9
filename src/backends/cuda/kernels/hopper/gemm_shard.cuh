// Instantiates Hopper's gemm for some of the schemes.
#pragma once

#include "backends/cuda/kernels/hopper/gemm.cuh"
#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {

template <>
struct Instances<GemmKernels> {
  template <SchemeId Id>
  static GemmKernels of() {
    return {gemms<Id, false>(std::make_index_sequence<kGemmShapes.size()>()),
            gemms<Id, true>(std::make_index_sequence<kGemmShapes.size()>())};
  }

  template <SchemeId Id, bool Grouped, size_t... Shapes>
  static auto gemms(std::index_sequence<Shapes...>) {
    return std::array{gemm_if_any<Id, Grouped, Shapes>()...};
  }

  template <SchemeId Id, bool Grouped, size_t Shape>
  static Kernel<GemmArgs> gemm_if_any() {
    if constexpr ((Grouped ? has_grouped_gemm : has_gemm)(Id, kGemmShapes[Shape])) {
      return make_kernel<GemmArgs>(gemm<Id, Shape, Grouped>, Grouped ? "grouped_gemm" : "gemm");
    } else {
      return {};
    }
  }
};

}  // namespace packdot::cuda
