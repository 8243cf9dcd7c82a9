#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/route.cuh"
#include "backends/cuda/kernels/scan.cuh"

namespace packdot::cuda {
namespace {

/// Every block counts all pairs for itself. That is cheap beside copying the tokens, and needs
/// neither a kernel before it nor cleared memory.
class ScatterBlock {
  static constexpr int kThreads = ScatterArgs::kThreads;

 public:
  struct Shared {
    int counts[kThreads];   ///< of each expert
    int next[kThreads];     ///< the pairs of earlier blocks, and then the block's first slot
    int experts[kThreads];  ///< of the block's own pairs
    int slots[kThreads];
  };

  PACKDOT_DEVICE ScatterBlock(const ScatterArgs& args, Shared& shared)
      : args_(args),
        shared_(shared),
        per_token_(args.choices.per_token),
        first_token_(blockIdx.x * args.block_tokens),
        tokens_(min(args.tokens - first_token_, args.block_tokens)) {}

  PACKDOT_DEVICE void run() const {
    start_next_kernel();
    shared_.counts[threadIdx.x] = shared_.next[threadIdx.x] = 0;
    __syncthreads();
    wait_for_previous_kernel();
    count_pairs();
    __syncthreads();
    place_experts();
    __syncthreads();
    if (threadIdx.x < tokens_ * per_token_) place_pair(threadIdx.x);
    __syncthreads();
    copy_tokens();
  }

 private:
  PACKDOT_DEVICE void count_pairs() const {
    constexpr int kBatch = 4;
    const int pairs = args_.tokens * per_token_;
    for (int first = threadIdx.x; first < pairs; first += kBatch * kThreads) {
      int experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pair = min(first + i * kThreads, pairs - 1);
        experts[i] = listed_expert(args_.choices, pair / per_token_, pair % per_token_);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pair = first + i * kThreads, own = pair - first_token_ * per_token_;
        if (own >= 0 && own < tokens_ * per_token_) shared_.experts[own] = experts[i];
        if (pair >= pairs || experts[i] < 0) continue;
        atomicAdd(&shared_.counts[experts[i]], 1);
        if (own < 0) atomicAdd(&shared_.next[experts[i]], 1);
      }
    }
  }

  /// A thread takes an expert. One scan sums the slots in its low half, and the runs in its high.
  PACKDOT_DEVICE void place_experts() const {
    const ExpertRuns& runs = args_.runs;
    const int count = shared_.counts[threadIdx.x];
    const int slots = (count + args_.slot_step - 1) / args_.slot_step * args_.slot_step;
    const int own_runs = (count + runs.tokens - 1) / runs.tokens;
    const auto [before, all] = scan_block(int64_t{own_runs} << 32 | slots);
    const auto first_slot = static_cast<int>(before);
    shared_.next[threadIdx.x] += first_slot;
    if (blockIdx.x > 0) return;
    for (int i = 0; i < own_runs; ++i) {
      runs.list[(before >> 32) + i] = {
          first_slot + i * runs.tokens,
          static_cast<int16_t>(min(count - i * runs.tokens, runs.tokens)),
          static_cast<int16_t>(threadIdx.x)};
    }
    for (auto i = (all >> 32) + threadIdx.x; i < runs.most; i += kThreads) runs.list[i] = {};
  }

  /// The sort is stable, so a second one with other tokens gives the same slots.
  PACKDOT_DEVICE void place_pair(int own) const {
    const int expert = shared_.experts[own];
    int slot = -1;
    if (expert >= 0) {
      slot = shared_.next[expert];
      for (int earlier = 0; earlier < own; ++earlier) slot += shared_.experts[earlier] == expert;
      if (args_.scales) args_.sorted_scales[slot] = args_.scales[first_token_ + own / per_token_];
    }
    shared_.slots[own] = args_.slots[first_token_ * per_token_ + own] = slot;
  }

  PACKDOT_DEVICE void copy_tokens() const {
    const int vectors = args_.row_bytes / 16;
    for (int i = threadIdx.x; i < tokens_ * vectors; i += kThreads) {
      const int m = i / vectors, at = i % vectors;
      const uint4 vector = reinterpret_cast<const uint4*>(args_.x.row(first_token_ + m))[at];
      for (int j = 0; j < per_token_; ++j) {
        const int slot = shared_.slots[m * per_token_ + j];
        if (slot >= 0) reinterpret_cast<uint4*>(args_.sorted.row(slot))[at] = vector;
      }
    }
  }

  const ScatterArgs& args_;
  Shared& shared_;
  int per_token_;
  int first_token_;
  int tokens_;
};

__global__ void __launch_bounds__(ScatterArgs::kThreads)
    scatter(const __grid_constant__ ScatterArgs args) {
  __shared__ ScatterBlock::Shared shared;
  ScatterBlock(args, shared).run();
}

__global__ void __launch_bounds__(CombineArgs::kThreads)
    combine(const __grid_constant__ CombineArgs args) {
  constexpr int kBatch = 8;
  const int m = blockIdx.x / args.token_blocks();
  const int col = 4 * (blockIdx.x % args.token_blocks() * CombineArgs::kThreads + threadIdx.x);
  const int count = args.choices.per_token, lane = threadIdx.x % kWarp;
  start_next_kernel();
  // The first product lets nothing start before the choices and slots are there.
  const Choice own = load_choice(args.choices, m);
  const int pair = m * count + lane;
  const int own_slot = own.expert < 0 ? -1 : args.slots ? __ldcg(args.slots + pair) : pair;
  wait_for_previous_kernel();

  const bool inside = col < args.cols;
  Quad sum = args.residual && inside ? load_floats(args.residual, m, col, args.cols - col) : Quad{};
  with_constant_type(args.outputs.type, [&](DType type) {
    for (int first = 0; first < count; first += kBatch) {
      Quad outputs[kBatch];
      float shares[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int slot = __shfl_sync(kAllLanes, own_slot, first + i);
        shares[i] = __shfl_sync(kAllLanes, own_slot < 0 ? 0.0F : own.share, first + i);
        outputs[i] = slot >= 0 && inside
                         ? load_aligned<4>(args.outputs.row(slot) + col * size_of(type), type)
                         : Quad{};
      }
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i)
        sum.v[i % 4] = fmaf(shares[i / 4], outputs[i / 4].v[i % 4], sum.v[i % 4]);
    }
  });
  if (inside) store_floats(args.y, m, col, args.cols - col, sum);
}

}  // namespace

Kernel<ScatterArgs> scatter_kernel() { return make_kernel<ScatterArgs>(scatter, "scatter"); }
Kernel<CombineArgs> combine_kernel() { return make_kernel<CombineArgs>(combine, "combine"); }

}  // namespace packdot::cuda
