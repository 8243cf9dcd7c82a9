// Flash attention over a page table. Each block yields the softmax state of one run of keys.
#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/elements.cuh"

namespace packdot::cuda {

template <int ShapeIndex>
class AttentionBlock {
  static constexpr int kHeadSize = kAttentionShapes[ShapeIndex].head_size;
  static constexpr int kQueries = kAttentionShapes[ShapeIndex].queries();
  static constexpr int kKeys = kAttentionShapes[ShapeIndex].keys;
  static constexpr int kKeyWarps = kAttentionShapes[ShapeIndex].key_warps;
  static constexpr int kKeyPitch = kAttentionShapes[ShapeIndex].key_pitch();
  static constexpr int kStatePitch = kAttentionShapes[ShapeIndex].state_pitch();
  static constexpr int kStages = AttentionShape::kStages;
  /// Keys go in runs of 16, each of which lies in one page.
  static constexpr int kRuns = kKeys / 16;
  static constexpr int kWarpRuns = kRuns / kKeyWarps;
  static constexpr int kRunBytes = 16 * kKeyPitch;

 public:
  static constexpr int kThreads = kAttentionShapes[ShapeIndex].threads();

  /// For each run of each stage, the end of the keys that it really holds.
  using RunEnds = int[kStages][kRuns];

  PACKDOT_DEVICE AttentionBlock(const AttentionArgs& args, std::byte* shared, RunEnds& run_ends)
      : args_(args), shared_(shared), run_ends_(run_ends) {}

  PACKDOT_DEVICE void run() {
    if (!find_work()) return;
    if (first_key_ >= end_key_) return write_results<false>();
    request(0, first_key_);
    load_queries();
#pragma unroll 1
    for (int key = first_key_, stage = 0; key < end_key_; key += kKeys, stage ^= 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (key + kKeys < end_key_) request(stage ^ 1, key + kKeys);
      attend(stage, key);
    }
    __syncthreads();
    store_states();
    __syncthreads();
    write_results<true>();
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int warp() { return threadIdx.x / kWarp; }
  static PACKDOT_DEVICE int key_warp() { return warp() % kKeyWarps; }
  /// The query, counted in the block, that is row g or g + 8 of this lane's fragments.
  static PACKDOT_DEVICE int own_query(int half) {
    return warp() / kKeyWarps * 16 + lane() / 4 + 8 * half;
  }

  PACKDOT_DEVICE int token_of(int query) const {
    return first_token_ + (first_query_ + query) / args_.heads_per_kv_head;
  }
  PACKDOT_DEVICE int head_of(int query) const {
    return kv_head_ * args_.heads_per_kv_head + (first_query_ + query) % args_.heads_per_kv_head;
  }
  PACKDOT_DEVICE int keys_seen_by(int query) const {
    return args_.causal ? length_ - (end_token_ - 1 - token_of(query)) : length_;
  }

  /// Finds this block's sequence, queries and keys; false if it has no queries.
  PACKDOT_DEVICE bool find_work() {
    const int group = args_.heads_per_kv_head;
    kv_head_ = blockIdx.x % args_.pool.kv_heads;
    split_ = blockIdx.x / args_.pool.kv_heads % args_.splits;
    // Later queries see more keys, so they go first.
    const int tile = args_.tiles - 1 - blockIdx.x / args_.pool.kv_heads / args_.splits;

    // Sequence s starts at tile (queries before it) / kQueries + s, which leaves each one enough
    // tiles and needs no prefix sum. The padding rows are one more sequence, with no keys.
    const auto start_of = [&](int s) { return min(max(args_.query_starts[s], 0), args_.tokens); };
    const auto first_tile_of = [&](int s) { return start_of(s) * group / kQueries + s; };
    int started = 0;
    for (int s = 1 + lane(); s <= args_.sequences; s += kWarp) started += first_tile_of(s) <= tile;
    sequence_ = __reduce_add_sync(kAllLanes, started);

    const bool padding = sequence_ == args_.sequences;
    first_token_ = start_of(sequence_);
    end_token_ = padding ? args_.tokens : start_of(sequence_ + 1);
    length_ = padding ? 0 : min(max(args_.lengths[sequence_], 0), args_.most_keys);
    first_query_ = (tile - first_tile_of(sequence_)) * kQueries;
    queries_ = min((end_token_ - first_token_) * group - first_query_, kQueries);
    if (first_query_ < 0 || queries_ <= 0) return false;

    const int keys = max(keys_seen_by(queries_ - 1), 0);
    const int share = (keys + args_.splits * kKeys - 1) / (args_.splits * kKeys) * kKeys;
    first_key_ = split_ * share;
    end_key_ = min(first_key_ + share, keys);
    return true;
  }

  /// A run of keys or, from kRuns on, of values.
  PACKDOT_DEVICE std::byte* staged(int stage, int run) const {
    return shared_ + (stage * 2 * kRuns + run) * kRunBytes;
  }

  PACKDOT_DEVICE void request(int stage, int first_key) {
    const PagePool& pool = args_.pool;
    const auto* pages = reinterpret_cast<const int32_t*>(args_.page_table.row(sequence_));
    for (int run = warp(); run < kRuns; run += kThreads / kWarp) {
      const int key = first_key + 16 * run;
      const int page = key < end_key_ ? pages[key >> pool.page_shift] : -1;
      const bool in_pool = page >= 0 && page < pool.pages;
      const int count = in_pool ? min(end_key_ - key, 16) : 0;
      const int64_t row = in_pool ? pool.row(page, kv_head_, key) : 0;
      if (lane() == 0) run_ends_[stage][run] = key + count;
      copy_rows(staged(stage, run), pool.keys, row, count);
      copy_rows(staged(stage, kRuns + run), pool.values, row, count);
    }
    commit_copies();
  }

  /// Rows from `count` on become zeros: the pool may hold NaN there, which no weight would cancel.
  PACKDOT_DEVICE void copy_rows(std::byte* to, const Rows& from, int64_t first, int count) const {
    const int head_size = args_.pool.head_size;
    if (!args_.pool.aligned) {
#pragma unroll 1
      for (int i = lane(); i < 16 * kHeadSize; i += kWarp) {
        const int row = i / kHeadSize, col = i % kHeadSize;
        const auto* source = reinterpret_cast<const uint16_t*>(from.row(first + row));
        reinterpret_cast<uint16_t*>(to + row * kKeyPitch)[col] =
            row < count && col < head_size ? source[col] : 0;
      }
      return;
    }
    constexpr int kRowLanes = kHeadSize / 8;
    constexpr int kStep = kWarp / kRowLanes;
    const int own = lane() / kRowLanes, col = lane() % kRowLanes * 8;
    const std::byte* source = from.row(first + own) + 2 * col;
    const int valid = col < head_size ? count - own : 0;
#pragma unroll
    for (int row = 0; row < 16; row += kStep, source += kStep * from.pitch) {
      copy_async(to + (own + row) * kKeyPitch + 2 * col, source, row < valid);
    }
  }

  PACKDOT_DEVICE void load_queries() {
    const int head_size = args_.pool.head_size;
    float q[2][kHeadSize / 4];
    with_constant_type(args_.q.type, [&](DType type) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = min(own_query(half), queries_ - 1);
        const std::byte* row =
            args_.q.row(token_of(query)) + int64_t{head_of(query)} * head_size * size_of(type);
#pragma unroll
        for (int i = 0; i < kHeadSize / 4; ++i) {
          const int col = i / 2 * 8 + lane() % 4 * 2 + i % 2;
          q[half][i] = col < head_size ? load_element(row, type, col) : 0.0F;
        }
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0.0F;
      for (const float v : q[half]) largest = fmaxf(largest, fabsf(v));
      const float divisor = f16_range_divisor(reduce_lanes<4>(largest, Max()));
      const float factor = 1.0F / divisor;
#pragma unroll
      for (int i = 0; i < kHeadSize / 4; i += 2) {
        q_[i / 4][i % 4 + half] = pack_f16x2(q[half][i] * factor, q[half][i + 1] * factor);
      }
      to_log2_[half] = divisor * args_.scale * 1.4426950408889634F;
      seen_[half] = keys_seen_by(min(own_query(half), queries_ - 1));
    }
  }

  PACKDOT_DEVICE void attend(int stage, int first_key) {
    const int first_run = key_warp() * kWarpRuns;
    float scores[kWarpRuns][2][4] = {};
    const std::byte* keys =
        staged(stage, first_run) + (lane() % 8 + lane() / 16 * 8) * kKeyPitch + lane() / 8 % 2 * 16;
#pragma unroll
    for (int d = 0; d < kHeadSize / 16; ++d) {
#pragma unroll
      for (int run = 0; run < kWarpRuns; ++run) {
        uint32_t k[4];
        load_matrices(k, keys + run * kRunBytes + 32 * d);
        mma_f16(scores[run][0], q_[d], k[0], k[1]);
        mma_f16(scores[run][1], q_[d], k[2], k[3]);
      }
    }

    uint32_t weights[kWarpRuns][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = largest_[half];
#pragma unroll
      for (int run = 0; run < kWarpRuns; ++run) {
        const int own_key = first_key + 16 * (first_run + run) + lane() % 4 * 2;
        const int visible = min(seen_[half], run_ends_[stage][first_run + run]) - own_key;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& score = scores[run][i / 2][2 * half + i % 2];
          score = i / 2 * 8 + i % 2 < visible ? score * to_log2_[half] : -INFINITY;
          largest = fmaxf(largest, score);
        }
      }
      largest = reduce_lanes<4>(largest, Max());
      const float base = largest == -INFINITY ? 0.0F : largest;
      const float shrink = fast_exp2(largest_[half] - base);
      largest_[half] = largest;
      total_[half] *= shrink;
#pragma unroll
      for (auto& sums : sums_) sums[2 * half] *= shrink, sums[2 * half + 1] *= shrink;
#pragma unroll
      for (int run = 0; run < kWarpRuns; ++run) {
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const float first = fast_exp2(scores[run][n][2 * half] - base);
          const float second = fast_exp2(scores[run][n][2 * half + 1] - base);
          total_[half] += first + second;
          weights[run][2 * n + half] = pack_f16x2(first, second);
        }
      }
    }

    const std::byte* values =
        staged(stage, kRuns + first_run) + lane() % 16 * kKeyPitch + lane() / 16 * 16;
#pragma unroll
    for (int run = 0; run < kWarpRuns; ++run) {
#pragma unroll
      for (int d = 0; d < kHeadSize / 16; ++d) {
        uint32_t v[4];
        load_matrices_transposed(v, values + run * kRunBytes + 32 * d);
        mma_f16(sums_[2 * d], weights[run], v[0], v[1]);
        mma_f16(sums_[2 * d + 1], weights[run], v[2], v[3]);
      }
    }
  }

  PACKDOT_DEVICE float* state(int part, int query) const {
    return reinterpret_cast<float*>(shared_) + (part * kQueries + query) * kStatePitch;
  }

  PACKDOT_DEVICE void store_states() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* own = reinterpret_cast<float2*>(state(key_warp(), own_query(half)));
#pragma unroll
      for (int n = 0; n < kHeadSize / 8; ++n) {
        own[4 * n + lane() % 4] = {sums_[n][2 * half], sums_[n][2 * half + 1]};
      }
      const float total = reduce_lanes<4>(total_[half], Sum());
      if (lane() % 4 == 0) own[kHeadSize / 2] = {largest_[half], total};
    }
  }

  /// Merges the key warps' states. A thread writes four elements of a query's result.
  template <bool HasKeys>
  PACKDOT_DEVICE void write_results() const {
    constexpr int kQuads = kHeadSize / 4;
    const int head_size = args_.pool.head_size;
    const int col = threadIdx.x % kQuads * 4;
    for (int query = threadIdx.x / kQuads; query < queries_; query += kThreads / kQuads) {
      float largest = -INFINITY;
      float total = 0.0F;
      Quad y = {};
      if constexpr (HasKeys) {
#pragma unroll
        for (int part = 0; part < kKeyWarps; ++part) {
          largest = fmaxf(largest, state(part, query)[kHeadSize]);
        }
#pragma unroll
        for (int part = 0; part < kKeyWarps; ++part) {
          const float* from = state(part, query);
          const float weight = largest == -INFINITY ? 0.0F : fast_exp2(from[kHeadSize] - largest);
          const float4 sums = *reinterpret_cast<const float4*>(from + col);
          y = {{fmaf(weight, sums.x, y.v[0]), fmaf(weight, sums.y, y.v[1]),
                fmaf(weight, sums.z, y.v[2]), fmaf(weight, sums.w, y.v[3])}};
          total = fmaf(weight, from[kHeadSize + 1], total);
        }
        const float inverse = 1.0F / total;
        for (float& v : y.v) v = total == 0.0F ? 0.0F : v * inverse;
      }
      const int64_t row = int64_t{token_of(query)} * args_.splits + split_;
      store_quad(args_.out.y, row, int64_t{head_of(query)} * head_size + col, head_size - col, y);
      if (col == 0 && args_.out.lse) {
        reinterpret_cast<float*>(args_.out.lse.row(row))[head_of(query)] =
            (largest + log2f(total)) * 0.6931471805599453F;
      }
    }
  }

  const AttentionArgs& args_;
  std::byte* shared_;
  RunEnds& run_ends_;

  int sequence_, kv_head_, split_;
  int first_token_, end_token_, length_;  // of the sequence
  int first_query_, queries_;             // of the block, counted in the sequence
  int first_key_, end_key_;

  // The lane's two queries. Scores are in units of log 2.
  uint32_t q_[kHeadSize / 16][4];
  float to_log2_[2];
  int seen_[2];
  float largest_[2] = {-INFINITY, -INFINITY};
  float total_[2] = {};
  float sums_[kHeadSize / 8][4] = {};
};

}  // namespace packdot::cuda
