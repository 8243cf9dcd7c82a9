// Merges the states of the blocks that split a query's keys, without a second kernel.
//
// An Exchange serves one query. Where several blocks have keys, each calls `announce` early on,
// then `expect`, `put` for each quad of its state, and `collect`. That is true in one of them,
// which then finds all the `states`.
#pragma once

#include "backends/cuda/kernels/softmax.cuh"
#include "backends/cuda/kernels/step.h"

namespace packdot::cuda {

/// Takes the query's warp in each of the `blocks`, which gives its own `state(col)`. One of them
/// calls `store(col, merged)`.
template <int HeadSize, class Exchange, class State, class Store>
PACKDOT_DEVICE void merge_blocks(const Exchange& exchange, int blocks, State state, Store store) {
  constexpr int kPitch = StepPlan{HeadSize}.state_pitch();
  const int own = 4 * (threadIdx.x % kWarp);
  if (own >= HeadSize) return;
  if (blocks > 1) exchange.expect(blocks);
#pragma unroll
  for (int first = 0; first < HeadSize; first += 4 * kWarp) {
    const int col = first + own;
    const SoftmaxState part = state(col);
    if (blocks == 1) {
      store(col, part);
      continue;
    }
    const auto& v = part.sums.v;
    exchange.put(blocks, col, {v[0], v[1], v[2], v[3]});
    if (col == 0) exchange.put(blocks, HeadSize, {part.largest, part.total});
  }
  if (blocks == 1 || !exchange.collect(blocks)) return;
#pragma unroll
  for (int first = 0; first < HeadSize; first += 4 * kWarp) {
    store(first + own, SoftmaxState::merge<StepPlan::kMostSplits, HeadSize>(
                           exchange.states(blocks), kPitch, blocks, first + own));
  }
}

}  // namespace packdot::cuda
