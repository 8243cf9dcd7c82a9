#include "backends/cuda/kernels/scan.cuh"
#include "backends/cuda/kernels/select.h"

namespace packdot::cuda {
namespace {

constexpr int kRun = SelectRound::kRun;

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
  constexpr uint32_t kSpoiled = ~0U;  // above the rank of any number, so it wins every round
  const Run run(args.round, [&](int64_t row, int first, uint32_t(&ranks)[kRun]) {
    const auto x = load_floats<kRun>(args.x, row, first, args.round.count - first);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      ranks[i] = args.finite && !isfinite(x.v[i]) ? kSpoiled : isnan(x.v[i]) ? 0 : rank_of(x.v[i]);
    }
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
    args.indices[run.list] = winner.rank == kSpoiled ? -1 : winner.index;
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

/// The scores of one head and token.
class BlockList {
 public:
  PACKDOT_DEVICE BlockList(const TopArgs& args, int64_t head, int token)
      : args_(args), head_(head), token_(token) {}

  /// The ranks of blocks `first + i · step`. All the loads are in flight at once.
  template <int Count>
  PACKDOT_DEVICE void read(int first, int step, uint32_t (&ranks)[Count]) const {
    const int valid = args_.valid ? min(max(args_.valid[token_], 0), args_.blocks) : args_.blocks;
    const std::byte* from = args_.scores.row(head_ * args_.blocks + first) + int64_t{4} * token_;
    float scores[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i, from += step * args_.scores.pitch) {
      scores[i] = i * step < valid - first ? *reinterpret_cast<const float*>(from) : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int j = first + i * step;
      const bool forced = j < args_.force_begin || j >= valid - args_.force_end;
      ranks[i] = j >= valid ? 0 : forced ? ~0U : rank_of(fmaxf(scores[i], -INFINITY));
    }
  }

  PACKDOT_DEVICE void write(int chunk, int place, const Contender& winner) const {
    const SelectRound& round = args_.round;
    if (round.to) {
      round.to[((head_ * args_.tokens + token_) * round.chunks + chunk) * args_.k + place] = winner;
    } else {
      reinterpret_cast<int32_t*>(args_.y.row(token_))[head_ * args_.k + place] = winner.index;
    }
  }

 private:
  const TopArgs& args_;
  int64_t head_;
  int token_;
};

/// A tournament. Each lane stands for a *heat* of 32 neighbouring blocks. The best of the best heat
/// wins, and then the whole warp finds the best that is left in that heat.
__global__ void __launch_bounds__(FewRound::kTokens* kWarp)
    top_few(const __grid_constant__ TopArgs args) {
  constexpr int kTokens = FewRound::kTokens;
  static_assert(FewRound::kChunk == kWarp * kWarp);
  // The padding keeps every access free of bank conflicts.
  __shared__ struct {
    uint32_t heats[kWarp][kWarp + 1];
    uint32_t padding[kWarp / kTokens];
  } lists[kTokens];
  const unsigned tiles = (args.tokens + kTokens - 1) / kTokens;
  const int first_token = blockIdx.x % tiles * kTokens;
  const int chunk = blockIdx.x / tiles % args.round.chunks;
  const int head = blockIdx.x / tiles / args.round.chunks;
  start_next_kernel();
  wait_for_previous_kernel();
  if (const int own = threadIdx.x % kTokens; first_token + own < args.tokens) {
    uint32_t ranks[kWarp];
    BlockList(args, head, first_token + own)
        .read(chunk * FewRound::kChunk + threadIdx.x / kTokens, kWarp, ranks);
#pragma unroll
    for (int i = 0; i < kWarp; ++i) lists[own].heats[i][threadIdx.x / kTokens] = ranks[i];
  }
  __syncthreads();

  const int lane = threadIdx.x % kWarp, warp = warp_index();
  if (first_token + warp >= args.tokens) return;
  const auto& heats = lists[warp].heats;
  const auto first_lane = [](bool passes) { return __ffs(__ballot_sync(kAllLanes, passes)) - 1; };
  uint32_t best = 0, left = ~0U;  // of this lane's heat
#pragma unroll
  for (int i = 0; i < kWarp; ++i) best = max(best, heats[lane][i]);
  Contender own = {0, -1};  // lane i keeps winner i
  int winners = 0;
  for (; winners < args.k; ++winners) {
    const uint32_t top = __reduce_max_sync(kAllLanes, best);
    if (top == 0) break;
    const int heat = first_lane(best == top);
    const uint32_t rank = __shfl_sync(kAllLanes, left, heat) >> lane & 1 ? heats[heat][lane] : 0;
    const int winner = first_lane(rank == top);
    const uint32_t next = __reduce_max_sync(kAllLanes, lane == winner ? 0 : rank);
    if (lane == heat) best = next, left ^= 1U << winner;
    if (lane == winners) own = {top, chunk * FewRound::kChunk + heat * kWarp + winner};
  }
  int place = lane < winners ? 0 : lane;
  for (int i = 0; i < winners; ++i) place += __shfl_sync(kAllLanes, own.index, i) < own.index;
  if (lane < args.k) BlockList(args, head, first_token + warp).write(chunk, place, own);
}

/// Winners keep their order, so in every round the earlier of two equals is the lower block.
__global__ void __launch_bounds__(SelectRound::kMostThreads)
    top(const __grid_constant__ TopArgs args) {
  const unsigned index = blockIdx.x / args.round.chunks;
  const BlockList list(args, index / args.tokens, index % args.tokens);
  const Run run(args.round,
                [&](int64_t, int first, uint32_t(&ranks)[kRun]) { list.read(first, 1, ranks); });
  const auto write = [&](int place, const Contender& winner) {
    list.write(blockIdx.x % args.round.chunks, place, winner);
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
Kernel<TopArgs> top_few_kernel() { return make_kernel<TopArgs>(top_few, "top_few"); }
Kernel<TopArgs> top_kernel() { return make_kernel<TopArgs>(top, "top"); }

}  // namespace packdot::cuda
