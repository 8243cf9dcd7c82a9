// Instantiates the portable kernels for some of the schemes.
#pragma once

#include "backends/cuda/fold.h"
#include "backends/cuda/kernels/embed.cuh"
#include "backends/cuda/kernels/expert_matvec.cuh"
#include "backends/cuda/kernels/head_matvec.cuh"
#include "backends/cuda/kernels/matmul.cuh"
#include "backends/cuda/kernels/pair_matvec.cuh"
#include "backends/cuda/kernels/portable_matvec.cuh"
#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {

template <>
struct Instances<SchemeKernels> {
  template <SchemeId Id>
  static SchemeKernels of() {
    SchemeKernels kernels = {matmuls<Id, false>(std::make_index_sequence<kBlockShapes.size()>()),
                             make_kernel<EmbedArgs>(embed<Id>, "embed"),
                             make_kernel<PairMatvecArgs>(pair_matvec<Id>, "pair_matvec"),
                             make_kernel<ExpertMatvecArgs>(expert_matvec<Id>, "expert_matvec"),
                             make_kernel<HeadMatvecArgs>(head_matvec<Id>, "head_matvec"),
                             make_kernel<MatvecArgs>(range_matvec<HalfUnits<Id>>, "range_matvec")};
    if constexpr (RangePlan::has_integers(Id)) {
      kernels.integer_matvec =
          make_kernel<MatvecArgs>(range_matvec<IntegerUnits<Id>>, "integer_matvec");
    }
    if constexpr (can_fold(Id) || Id == SchemeId::W8A8)
      kernels.byte_matmul = matmuls<Id, true>(std::make_index_sequence<kByteShapes.size()>());
    return kernels;
  }

  template <SchemeId Id, bool Bytes, size_t... Shapes>
  static auto matmuls(std::index_sequence<Shapes...>) {
    const char* name = !Bytes ? "matmul" : can_fold(Id) ? "folded_matmul" : "integer_matmul";
    return std::array{make_kernel<MatmulArgs>(matmul<Id, Bytes, Shapes>, name)...};
  }
};

}  // namespace packdot::cuda
