#include "backends/cuda/kernels/float_index.h"
#include "backends/cuda/kernels/key_runs.cuh"
#include "backends/cuda/kernels/queries.cuh"

namespace packdot::cuda {
namespace {

template <int HeadSize>
class IndexScoresBlock {
  using Args = IndexScoresArgs;
  static constexpr int kKeys = Args::kKeys;
  static constexpr int kRuns = kKeys / 16;
  static constexpr int kPitch = run_pitch(HeadSize);

 public:
  using Present = bool[Args::kStages][kRuns];  ///< whether a run's page is in the pool

  PACKDOT_DEVICE IndexScoresBlock(const Args& args, std::byte* shared, Present& present)
      : args_(args), shared_(shared), present_(present), tile_(args.attention) {}

  PACKDOT_DEVICE void run() {
    if (tile_.queries <= 0) return;
    // A split is whole pages, so a block of keys never lies in two.
    const int first = tile_.first_key / step_, end = tile_.end_key / step_;
    if (first >= end) return;
    request(0, first);
    q_.load(tile_, 16 * warp_);
#pragma unroll 1
    for (int key = first, stage = 0; key < end; key += kKeys, stage ^= 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (key + kKeys < end) request(stage ^ 1, key + kKeys);
      if (16 * warp_ >= tile_.queries) continue;
      float scores[2 * kRuns][4] = {};
      score(scores, stage);
      args_.pooled > 0 ? write_sums(scores, stage, key, end) : write_largest(scores, stage, key);
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE int own_query(int half) const { return 16 * warp_ + lane() / 4 + 8 * half; }

  PACKDOT_DEVICE float& result(int64_t row, int query) const {
    return reinterpret_cast<float*>(args_.attention.out.y.row(row))[tile_.token_of(query)];
  }

  PACKDOT_DEVICE void request(int stage, int first_key) const {
    const Rows& keys = args_.attention.pool.keys;
    const KeyRows rows = tile_.rows_from((first_key + 16 * warp_) * step_, 16 * step_);
    if (lane() == 0) present_[stage][warp_] = rows.count > 0;
    request_run<HeadSize>(shared_ + (stage * kKeys + 16 * warp_) * kPitch,
                          {keys.row(rows.first + step_ - 1), keys.pitch * step_},
                          {0, rows.count / step_}, args_.attention.pool.head_size);
    commit_copies();
  }

  PACKDOT_DEVICE void score(float (&scores)[2 * kRuns][4], int stage) const {
    const std::byte* keys =
        shared_ + (stage * kKeys + lane() % 8 + lane() / 16 * 8) * kPitch + lane() / 8 % 2 * 16;
#pragma unroll
    for (int d = 0; d < HeadSize / 16; ++d) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        uint32_t k[4];
        load_matrices(k, keys + 16 * run * kPitch + 32 * d);
        mma_f16(scores[2 * run], q_.steps[d], k[0], k[1]);
        mma_f16(scores[2 * run + 1], q_.steps[d], k[2], k[3]);
      }
    }
  }

  /// A block is two stages.
  PACKDOT_DEVICE void write_largest(const float (&scores)[2 * kRuns][4], int stage, int key) {
    const int block = key / kBlockTokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int seen = present_[stage][0] ? q_.seen[half] - key - lane() % 4 * 2 : 0;
      float best = key % kBlockTokens == 0 ? -INFINITY : best_[half];
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i) {
        if (i / 2 * 8 + i % 2 < seen) best = fmaxf(best, scores[i / 2][2 * half + i % 2]);
      }
      best_[half] = best;
      if (key % kBlockTokens == 0 && key + kKeys < tile_.end_key) continue;
      best = reduce_lanes<4>(best, Max()) * q_.to_log2[half];
      const int query = own_query(half);
      if (lane() % 4 == 0 && query < tile_.queries && block < args_.blocks &&
          block * kBlockTokens < q_.seen[half]) {
        result(int64_t{tile_.head_of(query)} * args_.blocks + block, query) = best;
      }
    }
  }

  /// A token's heads are neighbouring rows of the scores.
  PACKDOT_DEVICE void write_sums(const float (&scores)[2 * kRuns][4], int stage, int key,
                                 int end) const {
    const int heads = args_.attention.heads_per_kv_head;
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      float sums[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums[half] = fmaxf(scores[i / 2][2 * half + i % 2], 0.0F) * q_.to_log2[half];
#pragma unroll
        for (int apart = 1; apart < 8; apart *= 2) {
          if (apart < heads) sums[half] += __shfl_xor_sync(kAllLanes, sums[half], 4 * apart);
        }
      }
      if (heads == 16) sums[0] += sums[1];
      const int block = key + i / 2 * 8 + lane() % 4 * 2 + i % 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = own_query(half);
        if ((query & heads - 1) != 0 || query >= tile_.queries) continue;
        if (block < min(min(end, args_.blocks), q_.seen[half] / step_))
          result(block, query) = present_[stage][i / 4] ? sums[half] : -INFINITY;
      }
    }
  }

  const Args& args_;
  std::byte* shared_;
  Present& present_;
  QueryTile<Args::kQueries, kBlockTokens> tile_;
  int warp_ = warp_index();
  int step_ = max(args_.pooled, 1);  ///< tokens from one key to the next
  WarpQueries<HeadSize> q_;
  float best_[2] = {};
};

template <int HeadSize>
__global__ void __launch_bounds__(IndexScoresArgs::kWarps* kWarp)
    index_scores(const __grid_constant__ IndexScoresArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  __shared__ typename IndexScoresBlock<HeadSize>::Present present;
  start_next_kernel();
  wait_for_previous_kernel();
  IndexScoresBlock<HeadSize>(args, shared, present).run();
}

__global__ void __launch_bounds__(BlockMaskArgs::kThreads)
    block_mask(const __grid_constant__ BlockMaskArgs args) {
  auto* words = reinterpret_cast<uint32_t*>(args.y.row(blockIdx.x));
  const auto* blocks = reinterpret_cast<const int32_t*>(args.blocks.row(blockIdx.x));
  start_next_kernel();
  wait_for_previous_kernel();
  const int64_t open = int64_t{args.valid[blockIdx.x]} * args.block_tokens;
  for (int64_t i = threadIdx.x; i < args.words; i += BlockMaskArgs::kThreads)
    words[i] = static_cast<uint32_t>(~0ULL << min(max(open - 32 * i, int64_t{0}), int64_t{32}));
  __syncthreads();
  for (int i = threadIdx.x; i < args.listed; i += BlockMaskArgs::kThreads) {
    const int64_t key = int64_t{blocks[i]} * args.block_tokens;
    if (key >= 0 && key / 32 < args.words)
      atomicOr(words + key / 32, ~0U >> (32 - args.block_tokens) << key % 32);
  }
}

}  // namespace

Kernel<IndexScoresArgs> index_scores_kernel(int head_size) {
  return make_kernel<IndexScoresArgs>(head_size == 128 ? index_scores<128> : index_scores<256>,
                                      "index_scores");
}

Kernel<BlockMaskArgs> block_mask_kernel() {
  return make_kernel<BlockMaskArgs>(block_mask, "block_mask");
}

}  // namespace packdot::cuda
