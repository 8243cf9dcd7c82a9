// Keys are the large operand of the tensor cores: they are decoded in registers, and a few queries
// waste no rows. Each warp takes a whole block, so its maxima stay in its lanes until the block
// ends.
#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/index_stream.cuh"

namespace packdot::cuda {

/// Writes -inf for the blocks that a token does not see. That can be most of y, so it goes along
/// rows, and a piece at a time between the rounds, where it hides behind their products.
class UnseenBlocks {
 public:
  PACKDOT_DEVICE explicit UnseenBlocks(const ScoreArgs& args)
      : args_(args), piece_(blockIdx.x * ScoreShape::kWarps + warp_index()) {}

  /// Returns false once there are no more.
  PACKDOT_DEVICE bool fill_piece() {
    const auto [across, down, all] = args_.pieces;
    if (piece_ >= all) return false;
    const unsigned head = piece_ / across / down;
    const int token = piece_ % across * kWarp + threadIdx.x % kWarp;
    const int first = (piece_ / across - head * down) * kWarp;
    piece_ += gridDim.x * ScoreShape::kWarps;
    const int unseen = token < args_.sequences.tokens
                           ? (args_.plan.seen[token] + kBlockTokens - 1) / kBlockTokens
                           : INT32_MAX;
    const int end = min(first + kWarp, args_.blocks);
    int block = max(first, __reduce_min_sync(kAllLanes, unseen));
    std::byte* to = args_.y.row(int64_t{head} * args_.blocks + block) + int64_t{4} * token;
    for (; block < end; ++block, to += args_.y.pitch) {
      if (block >= unseen) *reinterpret_cast<float*>(to) = -INFINITY;
    }
    return true;
  }

 private:
  const ScoreArgs& args_;
  unsigned piece_;
};

/// Calls `take(i, first, second)` with the products of this lane's two keys and its query i, from
/// `start` on. Product 4n + 2h + e of lane 4g + t is that of key 8h + g with query 8n + 2t + e.
template <int Count, class Take>
PACKDOT_DEVICE void take_products(const float (&products)[Count], int start, Take take) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i)
    take(start + i, products[i / 2 * 4 + i % 2], products[i / 2 * 4 + i % 2 + 2]);
}

/// `Queries` holds the small operand and runs the products.
template <Fp4Format Format, class Queries>
class ScoreBlock {
  using Quarter = IndexQuarter<Format>;
  using Stream = IndexStream<Format>;
  static constexpr int kWarps = ScoreShape::kWarps;
  static constexpr int kQueries = Queries::kShape.queries;
  static constexpr int kOperandBytes = Queries::kShape.operand_bytes();
  static constexpr int kOwn = kQueries / 4;

  struct Columns {
    int64_t offsets[kQueries];  ///< in y, of block 0
    int seen[kQueries];         ///< 0 where there is no query
  };
  static_assert(kOperandBytes + kWarps * Stream::kBytes + sizeof(Columns) ==
                Queries::kShape.shared_bytes());

 public:
  PACKDOT_DEVICE ScoreBlock(const ScoreArgs& args, std::byte* shared)
      : args_(args),
        queries_(shared),
        stream_(args.keys, shared + kOperandBytes + warp_index() * Stream::kBytes),
        columns_(*reinterpret_cast<Columns*>(shared + kOperandBytes + kWarps * Stream::kBytes)),
        unseen_(args) {}

  PACKDOT_DEVICE void run() {
    const ScoreTotals totals = *args_.plan.totals;
    const int64_t all = totals.cost * args_.stacks;
    const int64_t first = all * blockIdx.x / gridDim.x;
    int left = static_cast<int>(all * (blockIdx.x + 1) / gridDim.x - first);
    if (left > 0) {
      const ScoreTile* tile = tile_at(first / args_.stacks, totals.tiles);
      const int64_t within = first - tile->cost_before * args_.stacks;
      int stack = static_cast<int>(within / tile->cost());
      for (int from = static_cast<int>(within % tile->cost()); left > 0; from = 0) {
        const int cost = min(tile->cost() - from, left);
        if (from / 2 < (from + cost) / 2) score(*tile, stack, from / 2, (from + cost) / 2);
        left -= cost;
        if (++stack == args_.stacks) stack = 0, ++tile;
      }
    }
    while (unseen_.fill_piece()) {
    }
  }

 private:
  struct Query {
    int token;
    int head;
    bool exists;
  };

  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  /// The lanes probe 32 tiles at once.
  PACKDOT_DEVICE const ScoreTile* tile_at(int64_t cost, int count) const {
    const ScoreTile* first = args_.plan.tiles;
    while (count > 1) {
      const int stride = (count + kWarp - 1) / kWarp;
      const bool before = lane() * stride < count && first[lane() * stride].cost_before <= cost;
      const int passed = (__popc(__ballot_sync(kAllLanes, before)) - 1) * stride;
      first += passed;
      count = min(count - passed, stride);
    }
    return first;
  }

  /// Neighbouring queries are neighbouring tokens, as in y.
  PACKDOT_DEVICE Query query_of(const ScoreTile& tile, int stack, unsigned column) const {
    const int token = column % args_.tile_tokens, row = column / args_.tile_tokens;
    const int head = stack / args_.key_heads * args_.stack_heads + row;
    return {tile.first_token + token, stack % args_.key_heads * args_.sharing + head,
            token < tile.tokens && row < args_.stack_heads && head < args_.sharing};
  }

  PACKDOT_DEVICE void load_queries(const ScoreTile& tile, int stack) {
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x; column < kQueries; column += kWarps * kWarp) {
      const auto [token, head, exists] = query_of(tile, stack, column);
      columns_.offsets[column] = args_.y.pitch * args_.blocks * head + int64_t{4} * token;
      columns_.seen[column] = exists ? args_.plan.seen[token] : 0;
    }
    queries_.load([&](int first) -> QueryQuarter<Format> {
      using Scales = typename Quarter::Scales;
      const auto [token, head, exists] = query_of(tile, stack, first + lane() / 4);
      const bool fp8 = args_.fp8_queries;
      if (!exists) return {.fp8 = fp8};
      const int quarter = lane() % 4;
      const auto* codes = reinterpret_cast<const uint4*>(args_.q.codes.row(token));
      if (fp8) return {{codes[8 * head + 2 * quarter]}, codes[8 * head + 2 * quarter + 1], true};
      return {{codes[4 * head + quarter], reinterpret_cast<const Scales&>(args_.q.scales.scale(
                                              token, head, quarter * sizeof(Scales)))}};
    });
    __syncthreads();
  }

  PACKDOT_DEVICE void score(const ScoreTile tile, int stack, int first_round, int end_round) {
    const int end = min(end_round * kWarps, tile.blocks);
    const auto page_of = [&](int block) {
      return block < end ? args_.pages[tile.first_entry + block] : -1;
    };
    const auto in_pool = [&](int page) { return static_cast<unsigned>(page) < args_.pool_pages; };
    const int key_head = stack % args_.key_heads;
    const auto begin_block = [&](int page) {
      stream_.begin_block(in_pool(page) ? page * args_.key_heads + key_head : -1);
    };

    int block = first_round * kWarps + warp_index();
    int page = page_of(block), next = page_of(block + kWarps);
    const int all_seen = args_.plan.seen[tile.first_token] / kBlockTokens;
    begin_block(page);
#pragma unroll
    for (int slice = 0; slice < Stream::kSlices; ++slice) stream_.request(slice);
    load_queries(tile, stack);
#pragma unroll 1
    for (int round = first_round; round < end_round; ++round, block += kWarps) {
      const int after = page_of(block + 2 * kWarps);
      float best[kOwn];
      begin_block(next);
      stream_.await_scales();
      // All warps take the same branch, since wgmma takes all four.
      bool usual = (round + 1) * kWarps <= all_seen;
      if (Quarter::kMx && usual) usual = __syncthreads_and(stream_.has_moderate_scales());
      usual ? find_usual_maxima(best) : find_maxima(block, best);
      store(block, in_pool(page), Quarter::gain(false) * Quarter::gain(usual), best);
      unseen_.fill_piece();
      page = next, next = after;
    }
  }

  /// `take` is that of take_products. A warp with no block multiplies whatever its buffer holds.
  template <bool Moderate, class Take>
  PACKDOT_DEVICE void multiply(int slice, Take take) {
    KeyOperand keys;
    stream_.template read<Moderate>(slice, keys);
    queries_.multiply(
        keys, [&] { stream_.request(slice); }, take);
  }

  /// With no mask and moderate scales. A running wgmma leaves other instructions only some of the
  /// registers' bandwidth, so it pays to unroll away every address.
  PACKDOT_DEVICE void find_usual_maxima(float (&best)[kOwn]) {
    constexpr int kUnrolled = Queries::kShape.hopper || kQueries == 8 ? Stream::kSlices : 1;
    multiply<true>(0, [&](int i, float first, float second) { best[i] = fmaxf(first, second); });
#pragma unroll kUnrolled
    for (int slice = 1; slice < Stream::kSlices; ++slice) {
      multiply<true>(slice, [&](int i, float first, float second) {
        best[i] = fmaxf(fmaxf(best[i], first), second);
      });
    }
  }

  PACKDOT_DEVICE void find_maxima(int block, float (&best)[kOwn]) {
#pragma unroll
    for (float& each : best) each = -INFINITY;
#pragma unroll 1
    for (int slice = 0; slice < Stream::kSlices; ++slice) {
      const int key = block * kBlockTokens + 16 * slice + lane() / 4;
      multiply<false>(slice, [&](int i, float first, float second) {
        const int seen = columns_.seen[i / 2 * 8 + lane() % 4 * 2 + i % 2];
        if (key < seen) best[i] = fmaxf(best[i], first);
        if (key + 8 < seen) best[i] = fmaxf(best[i], second);
      });
    }
  }

  /// A lane keeps half of its `Count` queries, and gives the others to the lane `Partner` away.
  template <int Count, int Partner>
  static PACKDOT_DEVICE void exchange(float (&best)[kOwn]) {
    const bool odd = Count > 1 && (lane() & Partner) != 0;
#pragma unroll
    for (int i = 0; i < (Count > 1 ? Count / 2 : 1); ++i) {
      const float low = best[2 * i], high = best[Count > 1 ? 2 * i + 1 : 0];
      best[i] = fmaxf(odd ? high : low, __shfl_xor_sync(kAllLanes, odd ? low : high, Partner));
    }
  }

  /// Three exchanges leave the warp with 32 neighbouring queries at a time.
  PACKDOT_DEVICE void store(int block, bool has_keys, float gain, float (&best)[kOwn]) const {
    exchange<kOwn, 4>(best);
    exchange<kOwn / 2, 8>(best);
    exchange<kOwn / 4, 16>(best);
    const int64_t offset = block * args_.y.pitch;
#pragma unroll
    for (int i = 0; i < (kQueries + kWarp - 1) / kWarp; ++i) {
      const int column = (kWarp * i + lane() / 8 * 8 + lane() % 4 * 2 + lane() / 4 % 2) % kQueries;
      auto* to = reinterpret_cast<float*>(args_.y.data + offset + columns_.offsets[column]);
      // NaN scales give -inf.
      const float score = has_keys ? fmaxf(best[i] * gain, -INFINITY) : -INFINITY;
      if (lane() < kQueries && block * kBlockTokens < columns_.seen[column]) *to = score;
    }
  }

  const ScoreArgs& args_;
  Queries queries_;
  Stream stream_;
  Columns& columns_;
  UnseenBlocks unseen_;
};

template <Fp4Format Format, class Queries>
__global__ void __launch_bounds__(ScoreShape::kWarps* kWarp, Queries::kShape.blocks)
    scores(const __grid_constant__ ScoreArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  start_next_kernel();
  wait_for_previous_kernel();
  ScoreBlock<Format, Queries>(args, shared).run();
}

/// The kernel for a shape, which is one of `Shapes`.
template <template <size_t> class Queries, size_t... Shapes>
Kernel<ScoreArgs> scores_kernel_among(Fp4Format format, size_t shape, const char* name) {
  using enum Fp4Format;
  void (*function)(ScoreArgs) = nullptr;
  ((function = shape != Shapes   ? function
               : format == Mxfp4 ? scores<Mxfp4, Queries<Shapes>>
                                 : scores<Nvfp4, Queries<Shapes>>),
   ...);
  return make_kernel(function, name);
}

}  // namespace packdot::cuda
