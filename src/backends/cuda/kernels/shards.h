// The schemes are dealt out to translation units that compile side by side. The build makes one
// unit for each shard and family of kernels, in which it instantiates kernels_in_shard.
#pragma once

#include <array>
#include <utility>

#include "formats/scheme.h"

namespace packdot::cuda {

inline constexpr int kShards = PACKDOT_CUDA_SHARDS;

/// A family's shard.cuh specialises this, with a function template `of<SchemeId>()`.
template <class Family>
struct Instances;

/// The kernels of a scheme whose number, modulo kShards, is `Shard`.
template <class Family, size_t Shard>
Family kernels_in_shard(SchemeId id);

#ifdef __CUDACC__
template <class Family, size_t Shard>
Family kernels_in_shard(SchemeId id) {
  constexpr auto kId = static_cast<SchemeId>(Shard);
  if constexpr (Shard + kShards < kSchemes.size()) {
    if (id != kId) return kernels_in_shard<Family, Shard + kShards>(id);
  }
  return Instances<Family>::template of<kId>();
}
#endif

template <class Family>
Family kernels_of(SchemeId id) {
  constexpr auto kFinders = []<size_t... Shard>(std::index_sequence<Shard...>) {
    return std::array{kernels_in_shard<Family, Shard>...};
  }
  (std::make_index_sequence<kShards>());
  return kFinders[static_cast<size_t>(id) % kShards](id);
}

}  // namespace packdot::cuda
