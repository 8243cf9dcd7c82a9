// How the bits of a patch move from the host's layout to the device's.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/kernels/fetch.h"
#include "ops/backend.h"

namespace packdot::cuda {

/// As FetchArgs has them.
struct PatchMap {
  PatchShape shape;
  std::vector<uint32_t> flips;
  std::vector<BitMove> moves;
};

/// Both back ends only move the bits of an unpacked row, and flip some. So the map follows from
/// repacking a few patterns, and neither layout is described a second time. It is absent for a
/// scheme whose values either of them changes, and for a CPU without SIMD. It needs no GPU.
std::optional<PatchMap> trace_patch(Backend& host, Layout layout);

}  // namespace packdot::cuda
