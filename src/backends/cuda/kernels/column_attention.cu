// The warps that share 16 queries divide the head's columns. Each has the queries and the sums of
// its own columns in registers, and they add up their partial scores in shared memory.
//
//   copies   | values(n)                  | keys(n+1)       |
//   warps    | partial scores of keys(n)  | softmax, sums   |     a barrier at each bar
//
// Where the values are the keys, as in latent attention, one copy serves both products, and the two
// buffers take turns.
#include "backends/cuda/kernels/column_attention.h"
#include "backends/cuda/kernels/key_runs.cuh"
#include "backends/cuda/kernels/packed_tile.cuh"
#include "backends/cuda/kernels/page_decoder.cuh"

namespace packdot::cuda {
namespace {

template <int HeadSize, bool FewQueries, class Args>
class ColumnBlock {
  static constexpr ColumnShape shape() { return {HeadSize, FewQueries}; }
  static constexpr bool kPacked = kIsPacked<Args>;
  static constexpr int kKeys = ColumnShape::kKeys;
  static constexpr int kWarps = shape().warps();
  static constexpr int kParts = shape().column_warps();
  static constexpr int kCols = HeadSize / kParts;
  static constexpr int kPitch = run_pitch(HeadSize);
  static constexpr int kStageBytes = shape().stage_bytes();
  /// PackedTile deals out whole pages.
  static constexpr int kDealt = kPacked ? kCodedPageTokens : kKeys;

  struct Stage {
    int64_t place = 0;  ///< its first row in the exact pool, or its page's row in the other
    int count = 0;
    bool packed = false;
  };

 public:
  static constexpr int kThreads = kWarps * kWarp;

  PACKDOT_DEVICE ColumnBlock(const Args& args, std::byte* shared)
      : args_(args), shared_(shared), tile_(args) {}

  PACKDOT_DEVICE void run() {
    if (tile_.queries <= 0) return;
    if (tile_.first_key < tile_.end_key) attend();
    write();
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE int first_query() const { return warp_ / kParts * 16; }
  PACKDOT_DEVICE int first_col() const { return warp_ % kParts * kCols; }

  /// A lane's scores of eight keys.
  PACKDOT_DEVICE float4& partial(int warp, int octet) const {
    auto* all = reinterpret_cast<float4*>(shared_ + 2 * kStageBytes);
    return all[(warp * kKeys / 8 + octet) * kWarp + lane()];
  }

  PACKDOT_DEVICE Stage stage_at(int key) const {
    if constexpr (kPacked) {
      const int first = key % kDealt;
      const BoxSource box = tile_.box_at(key - first);
      if (box.packed) return {box.place, kKeys, true};
      return {int64_t{box.place} * kDealt + first, kDealt - box.gap - first};
    } else {
      const KeyRows rows = tile_.rows_from(key, kKeys);
      return {rows.first, rows.count};
    }
  }

  /// Rows without a key become zeros: the pool may hold NaN there, which no weight would cancel.
  PACKDOT_DEVICE void request(std::byte* to, bool keys, const Stage& stage, int key) const {
    if constexpr (kPacked) {
      if (stage.packed) {
        const PageSide& side = keys ? args_.packed.keys : args_.packed.values;
        const std::byte* page = side.pages.row(stage.place);
        return PageDecoder<HeadSize, RunRows<HeadSize>, kWarps, kKeys>(to, key % kDealt)
            .fill(side, page, page);
      }
    }
    const Rows& from = keys ? args_.pool.keys : args_.pool.values;
#pragma unroll
    for (int i = 0; i < kKeys / kWarps; ++i) {
      const int row = warp_ + i * kWarps;
#pragma unroll
      for (int first = 0; first < HeadSize; first += 8 * kWarp) {
        const int col = first + 8 * lane();
        if (col >= HeadSize) continue;
        copy_async(to + row * kPitch + 2 * col, from.row(stage.place + row) + 2 * col,
                   row < stage.count && col < args_.pool.head_size);
      }
    }
    commit_copies();
  }

  /// Compressed pages are decoded straight from memory, which should be L2 by then.
  PACKDOT_DEVICE void prefetch(const Stage& stage, int key) const {
    if constexpr (kPacked) {
      if (!stage.packed || key % kDealt != 0) return;
      for (const PageSide* side : {&args_.packed.keys, &args_.packed.values}) {
        for (int at = 128 * threadIdx.x; at < side->reading.bytes; at += 128 * kThreads)
          prefetch_to_l2(side->pages.row(stage.place) + at);
      }
    }
  }

  PACKDOT_DEVICE void attend() {
    const bool shares = !kPacked && args_.pool.keys.data == args_.pool.values.data;
    std::byte* keys = shared_;
    std::byte* other = shared_ + kStageBytes;
    Stage stage = stage_at(tile_.first_key);
    request(keys, true, stage, tile_.first_key);
    Stage next = stage_at(tile_.first_key + kKeys);
    q_.load(tile_, first_query(), first_col());
#pragma unroll 1
    for (int key = tile_.first_key; key < tile_.end_key; key += kKeys) {
      const Stage later = stage_at(key + 2 * kKeys);
      const bool more = key + kKeys < tile_.end_key;
      wait_for_copies<0>();
      __syncthreads();
      if (more || !shares) request(other, false, shares ? next : stage, key);
      prefetch(next, key + kKeys);
      score(keys);
      if (!shares) wait_for_copies<0>();
      __syncthreads();
      if (more && !shares) request(keys, true, next, key + kKeys);
      mix(shares ? keys : other, key, stage.count);
      if (shares) std::swap(keys, other);
      stage = next, next = later;
    }
  }

  /// Each warp has scaled its queries in its own way, so it stores scores in units of log 2.
  PACKDOT_DEVICE void score(const std::byte* keys) const {
    float scores[kKeys / 8][4] = {};
    keys += (lane() % 8 + lane() / 16 * 8) * kPitch + lane() / 8 % 2 * 16 + 2 * first_col();
#pragma unroll
    for (int d = 0; d < kCols / 16; ++d) {
#pragma unroll
      for (int run = 0; run < kKeys / 16; ++run) {
        uint32_t k[4];
        load_matrices(k, keys + 16 * run * kPitch + 32 * d);
        mma_f16(scores[2 * run], q_.steps[d], k[0], k[1]);
        mma_f16(scores[2 * run + 1], q_.steps[d], k[2], k[3]);
      }
    }
    const auto& [upper, lower] = q_.to_log2;
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; ++octet) {
      const auto& own = scores[octet];
      partial(warp_, octet) = {own[0] * upper, own[1] * upper, own[2] * lower, own[3] * lower};
    }
  }

  /// The warps of the same queries add the parts in one order, and so get the same weights.
  PACKDOT_DEVICE void weigh(uint32_t (&weights)[kKeys / 16][4], int key, int count) {
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int i = 0; i < kParts * kKeys / 8; ++i) {
      const float4 part = partial(warp_ / kParts * kParts + i % kParts, i / kParts);
      auto& own = scores[i / kParts];
      own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
    }
    const int before = kPacked ? key % kDealt : 0, own = lane() % 4 * 2;
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto score = [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
      const int first = tile_.hidden_from(key - before, q_.seen[half]) - before - own;
      const int end = min(tile_.seen_from(key - before, q_.seen[half]) - before, count) - own;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        if (const int row = i / 2 * 8 + i % 2; row < first || row >= end) score(i) = -INFINITY;
      }
      shrink[half] = softmax_[half].template weigh<kKeys / 4>(1.0F, score);
#pragma unroll
      for (int i = 0; i < kKeys / 4; i += 2)
        weights[i / 4][i % 4 + half] = pack_f16x2(score(i), score(i + 1));
    }
    if (__all_sync(kAllLanes, shrink[0] == 1.0F && shrink[1] == 1.0F)) return;
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) sums_[i / 4][i % 4] *= shrink[i / 2 % 2];
  }

  PACKDOT_DEVICE void mix(const std::byte* values, int key, int count) {
    uint32_t weights[kKeys / 16][4];
    weigh(weights, key, count);
    values += lane() % 16 * kPitch + lane() / 16 * 16 + 2 * first_col();
#pragma unroll
    for (int run = 0; run < kKeys / 16; ++run) {
#pragma unroll
      for (int d = 0; d < kCols / 16; ++d) {
        uint32_t v[4];
        load_matrices_transposed(v, values + 16 * run * kPitch + 32 * d);
        mma_f16(sums_[2 * d], weights[run], v[0], v[1]);
        mma_f16(sums_[2 * d + 1], weights[run], v[2], v[3]);
      }
    }
  }

  PACKDOT_DEVICE void write() const {
    const Rows& y = args_.out.y;
    const int size = args_.pool.head_size, col = first_col() + lane() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query() + lane() / 4 + 8 * half;
      float largest = softmax_[half].largest, total = reduce_lanes<4>(softmax_[half].total, Sum());
      if (query >= tile_.queries) continue;
      const float shrink = add_sink(tile_.sink_of(query), largest, total);
      const float inverse = total == 0.0F ? 0.0F : shrink * fast_reciprocal(total);
      if (col == 0) tile_.store_lse(query, largest, total);
      with_constant_type(y.type, [&](DType type) {
        std::byte* to = y.row(tile_.result_row(query)) +
                        (int64_t{tile_.head_of(query)} * size + col) * size_of(type);
#pragma unroll
        for (int n = 0; n < kCols / 8; ++n) {
          const float* own = sums_[n] + 2 * half;
          if (col + 8 * n >= size) continue;
          store_aligned(to + 8 * n * size_of(type), type,
                        Floats<2>{{own[0] * inverse, own[1] * inverse}});
        }
      });
    }
  }

  const Args& args_;
  std::byte* shared_;
  TileFor<Args, shape().queries(), kDealt> tile_;
  int warp_ = warp_index();
  WarpQueries<kCols> q_;
  OnlineSoftmax softmax_[2];
  float sums_[kCols / 8][4] = {};
};

template <int HeadSize, bool FewQueries, class Args>
__global__ void __launch_bounds__(ColumnBlock<HeadSize, FewQueries, Args>::kThreads)
    column_attention(const __grid_constant__ Args args) {
  extern __shared__ __align__(16) std::byte shared[];
  start_next_kernel();
  wait_for_previous_kernel();
  ColumnBlock<HeadSize, FewQueries, Args>(args, shared).run();
}

}  // namespace

template <class Args>
Kernel<Args> column_attention_kernel(const ColumnShape& shape) {
  const auto of_size = [&]<int HeadSize>() {
    return shape.few_queries ? column_attention<HeadSize, true, Args>
                             : column_attention<HeadSize, false, Args>;
  };
  return make_kernel<Args>(shape.head_size == 512 ? of_size.template operator()<512>()
                                                  : of_size.template operator()<576>(),
                           "column_attention");
}

template Kernel<AttentionArgs> column_attention_kernel(const ColumnShape&);
template Kernel<PackedAttentionArgs> column_attention_kernel(const ColumnShape&);

}  // namespace packdot::cuda
