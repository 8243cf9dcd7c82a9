#include "backends/cuda/kernels/scan.cuh"
#include "backends/cuda/kernels/scores.cuh"

namespace packdot::cuda {
namespace {

/// One block. A thread takes a token, and lists the tile that ends with it.
__global__ void __launch_bounds__(ScorePlan::kThreads)
    plan_scores(const __grid_constant__ ScoreArgs args) {
  constexpr int kCostBits = 48;
  constexpr int64_t kOneTile = int64_t{1} << kCostBits;
  const Sequences& sequences = args.sequences;
  ScoreTotals totals = {};
  start_next_kernel();
  wait_for_previous_kernel();
  for (int first = 0; first < sequences.tokens; first += ScorePlan::kThreads) {
    ScoreTile tile = {};
    if (const int token = first + threadIdx.x; token < sequences.tokens) {
      const int s = sequences.find(token);
      const Sequence own = sequences[s];
      const int seen = min(int64_t{own.keys_seen_by(token)}, int64_t{args.blocks} * kBlockTokens);
      const int blocks = (seen + kBlockTokens - 1) / kBlockTokens;
      args.plan.seen[token] = seen;
      if (args.valid != nullptr) args.valid[token] = blocks;
      const int tokens = (token - own.first_token) % args.tile_tokens + 1;
      if (tokens == args.tile_tokens || token + 1 == sequences.tokens ||
          sequences.find(token + 1) != s) {
        tile = {0, token + 1 - tokens, tokens, own.first_entry, blocks};
      }
    }
    __syncthreads();
    const auto [before, all] = scan_block(tile.blocks > 0 ? kOneTile + tile.cost() : 0);
    tile.cost_before = totals.cost + before % kOneTile;
    if (tile.blocks > 0) args.plan.tiles[totals.tiles + before / kOneTile] = tile;
    totals.cost += all % kOneTile;
    totals.tiles += static_cast<int>(all / kOneTile);
  }
  if (threadIdx.x == 0) *args.plan.totals = totals;
}

/// Every warp holds all the queries.
template <size_t Shape>
class QueriesInRegisters {
 public:
  static constexpr ScoreShape kShape = kScoreShapes[Shape];

  PACKDOT_DEVICE explicit QueriesInRegisters(std::byte* /*shared*/) {}

  /// `quarter_from(first)` loads this lane's share of eight queries.
  template <class QuarterFrom>
  PACKDOT_DEVICE void load(QuarterFrom quarter_from) {
#pragma unroll
    for (int n = 0; n < kOctets; ++n) quarter_from(8 * n).decode(pairs_[n]);
  }

  template <class Meanwhile, class Take>
  PACKDOT_DEVICE void multiply(KeyOperand& keys, Meanwhile meanwhile, Take take) const {
    float sums[kOctets][4] = {};
    meanwhile();
#pragma unroll
    for (int step = 0; step < kIndexSize / 16; ++step) {
#pragma unroll
      for (int n = 0; n < kOctets; ++n) {
        mma_bf16(sums[n], keys[step], pairs_[n][2 * step], pairs_[n][2 * step + 1]);
      }
    }
#pragma unroll
    for (int n = 0; n < kOctets; ++n) take_products(sums[n], 2 * n, take);
  }

 private:
  static constexpr int kOctets = kShape.queries / 8;

  uint32_t pairs_[kOctets][kIndexSize / 8];
};

}  // namespace

Kernel<ScoreArgs> plan_scores_kernel() {
  return make_kernel<ScoreArgs>(plan_scores, "plan_scores");
}

Kernel<ScoreArgs> scores_kernel(Fp4Format format, size_t shape) {
  return scores_kernel_among<QueriesInRegisters, 0, 1, 2>(format, shape, "scores");
}

}  // namespace packdot::cuda
