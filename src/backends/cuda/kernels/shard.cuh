// Instantiates the kernels of some of the schemes. The build makes one unit of this for each shard.
#pragma once

#include <utility>

#include "backends/cuda/kernels/embed.cuh"
#include "backends/cuda/kernels/matmul.cuh"

namespace packdot::cuda {

template <SchemeId Id, size_t... Shapes>
SchemeKernels instantiate(std::index_sequence<Shapes...>) {
  return {{make_kernel<MatmulArgs>(matmul<Id, Shapes>, "matmul")...},
          make_kernel<EmbedArgs>(embed<Id>, "embed")};
}

template <size_t First>
SchemeKernels find_from(SchemeId id) {
  constexpr auto kId = static_cast<SchemeId>(First);
  if constexpr (First + kShards < kSchemes.size()) {
    if (id != kId) return find_from<First + kShards>(id);
  }
  return instantiate<kId>(std::make_index_sequence<kBlockShapes.size()>());
}

template <int Shard>
SchemeKernels kernels_in_shard(SchemeId id) {
  return find_from<Shard>(id);
}

}  // namespace packdot::cuda
