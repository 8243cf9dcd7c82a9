#include "backends/cuda/kernels/scan.cuh"
#include "backends/cuda/kernels/select.h"

namespace packdot::cuda {
namespace {

constexpr int kRun = SelectRound::kRun;

/// Of a value that is not NaN. Adding zero makes -0 equal to +0.
PACKDOT_DEVICE uint32_t rank_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits & 0x80000000 ? ~bits : bits | 0x80000000;
}

/// A thread's entries in one round.
struct Run {
  /// `ranks_from(list, first, ranks)` reads the op's values.
  template <class RanksFrom>
  PACKDOT_DEVICE Run(const SelectRound& round, RanksFrom ranks_from)
      : list(blockIdx.x / round.chunks) {
    const int first = blockIdx.x % round.chunks * SelectRound::kChunk + threadIdx.x * kRun;
    start_next_kernel();
    wait_for_previous_kernel();
    uint32_t ranks[kRun];
    if (!round.from) ranks_from(list, first, ranks);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i >= round.count) continue;
      own[i] =
          round.from ? round.from[list * round.count + first + i] : Contender{ranks[i], first + i};
    }
  }

  template <class Test>
  PACKDOT_DEVICE int count(Test test) const {
    int passed = 0;
    for (const Contender& each : own) passed += test(each.rank);
    return passed;
  }

  int64_t list;
  Contender own[kRun] = {};
};

__global__ void __launch_bounds__(SelectRound::kMostThreads)
    argmax(const __grid_constant__ ArgmaxArgs args) {
  const Run run(args.round, [&](int64_t row, int first, uint32_t(&ranks)[kRun]) {
    const auto x = load_floats<kRun>(args.x, row, first, args.round.count - first);
#pragma unroll
    for (int i = 0; i < kRun; ++i) ranks[i] = isnan(x.v[i]) ? 0 : rank_of(x.v[i]);
  });
  const auto larger = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
  uint64_t best = 0;
  for (const auto [rank, index] : run.own)
    best = larger(best, uint64_t{rank} << 32 | ~static_cast<uint32_t>(index));
  best = reduce_block(best, larger);
  if (threadIdx.x != 0) return;
  const Contender winner = {static_cast<uint32_t>(best >> 32), static_cast<int32_t>(~best)};
  if (args.round.to) {
    args.round.to[blockIdx.x] = winner;
  } else {
    args.indices[run.list] = winner.index;
  }
}

/// A rank that at least k of the block reach and at most k exceed, found a bit at a time; or 0 if
/// there are fewer.
PACKDOT_DEVICE uint32_t kth_rank(const Run& run, int k) {
  __shared__ int counts[32];
  if (threadIdx.x < 32) counts[threadIdx.x] = 0;
  __syncthreads();
  uint32_t found = 0;
  for (int bit = 31; bit >= 0; --bit) {
    const uint32_t trial = found | 1U << bit;
    const int count =
        __reduce_add_sync(kAllLanes, run.count([&](uint32_t rank) { return rank >= trial; }));
    if (threadIdx.x % kWarp == 0 && count > 0) atomicAdd(&counts[bit], count);
    __syncthreads();
    if (counts[bit] >= k) found = trial;
    if (counts[bit] == k) break;
  }
  return found;
}

/// Winners keep their order, so in every round the earlier of two equals is the lower block.
__global__ void __launch_bounds__(SelectRound::kMostThreads)
    top(const __grid_constant__ TopArgs args) {
  const int blocks = args.round.count;
  const Run run(args.round, [&](int64_t list, int first, uint32_t(&ranks)[kRun]) {
    const int64_t head = list / args.tokens, m = list % args.tokens;
    const int valid = args.valid ? min(max(args.valid[m], 0), blocks) : blocks;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int j = first + i;
      const auto* scores = reinterpret_cast<const float*>(args.scores.row(head * blocks + j));
      const bool forced = j < args.force_begin || j >= valid - args.force_end;
      ranks[i] = j >= valid ? 0 : forced ? ~0U : rank_of(fmaxf(scores[m], -INFINITY));
    }
  });
  const auto write = [&](int place, const Contender& winner) {
    if (args.round.to) {
      args.round.to[int64_t{blockIdx.x} * args.k + place] = winner;
    } else {
      reinterpret_cast<int32_t*>(args.y.row(
          run.list % args.tokens))[run.list / args.tokens * args.k + place] = winner.index;
    }
  };

  const uint32_t least = kth_rank(run, args.k);
  const auto above = [&](uint32_t rank) { return rank > least; };
  const auto tied = [&](uint32_t rank) { return rank == least; };
  const auto [before, all] = scan_block(run.count(above) << 16 | run.count(tied));
  const int open = least == 0 ? 0 : args.k - (all >> 16);
  int ties = before & 0xFFFF;
  int place = (before >> 16) + min(ties, open);
  for (const Contender& each : run.own) {
    if (above(each.rank) || (tied(each.rank) && ties++ < open)) write(place++, each);
  }
  for (int i = (all >> 16) + open + threadIdx.x; i < args.k; i += blockDim.x) write(i, {0, -1});
}

}  // namespace

Kernel<ArgmaxArgs> argmax_kernel() { return make_kernel<ArgmaxArgs>(argmax, "argmax"); }
Kernel<TopArgs> top_kernel() { return make_kernel<TopArgs>(top, "top"); }

}  // namespace packdot::cuda
