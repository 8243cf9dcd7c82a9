// Instantiates the portable kernels for some of the schemes.
#pragma once

#include "backends/cuda/kernels/embed.cuh"
#include "backends/cuda/kernels/expert_matvec.cuh"
#include "backends/cuda/kernels/head_matvec.cuh"
#include "backends/cuda/kernels/matmul.cuh"
#include "backends/cuda/kernels/pair_matvec.cuh"
#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {

template <>
struct Instances<SchemeKernels> {
  template <SchemeId Id>
  static SchemeKernels of() {
    return {matmuls<Id>(std::make_index_sequence<kBlockShapes.size()>()),
            make_kernel<EmbedArgs>(embed<Id>, "embed"),
            make_kernel<PairMatvecArgs>(pair_matvec<Id>, "pair_matvec"),
            make_kernel<ExpertMatvecArgs>(expert_matvec<Id>, "expert_matvec"),
            make_kernel<HeadMatvecArgs>(head_matvec<Id>, "head_matvec")};
  }

  template <SchemeId Id, size_t... Shapes>
  static auto matmuls(std::index_sequence<Shapes...>) {
    return std::array{make_kernel<MatmulArgs>(matmul<Id, Shapes>, "matmul")...};
  }
};

}  // namespace packdot::cuda
