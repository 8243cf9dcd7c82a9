// Portable flash attention over a page table. Each block yields the softmax state of one run of
// keys.
#pragma once

#include "backends/cuda/kernels/key_runs.cuh"
#include "backends/cuda/kernels/queries.cuh"

namespace packdot::cuda {

template <int ShapeIndex>
class AttentionBlock {
  static constexpr int kHeadSize = kAttentionShapes[ShapeIndex].head_size;
  static constexpr int kQueries = kAttentionShapes[ShapeIndex].queries();
  static constexpr int kKeys = kAttentionShapes[ShapeIndex].keys;
  static constexpr int kKeyWarps = kAttentionShapes[ShapeIndex].key_warps;
  static constexpr int kKeyPitch = run_pitch(kHeadSize);
  static constexpr int kStatePitch = kAttentionShapes[ShapeIndex].state_pitch();
  static constexpr int kStages = AttentionShape::kStages;
  static constexpr int kRuns = kKeys / 16;
  static constexpr int kWarpRuns = kRuns / kKeyWarps;
  static constexpr int kRunBytes = 16 * kKeyPitch;

 public:
  static constexpr int kThreads = kAttentionShapes[ShapeIndex].threads();

  /// For each run of each stage, the end of the keys that it really holds.
  using RunEnds = int[kStages][kRuns];

  PACKDOT_DEVICE AttentionBlock(const AttentionArgs& args, std::byte* shared, RunEnds& run_ends)
      : args_(args), shared_(shared), run_ends_(run_ends), tile_(args) {}

  PACKDOT_DEVICE void run() {
    if (tile_.queries <= 0) return;
    if (tile_.first_key >= tile_.end_key) return write_results(0);
    request(0, tile_.first_key);
    q_.load(tile_, first_query());
#pragma unroll 1
    for (int key = tile_.first_key, stage = 0; key < tile_.end_key; key += kKeys, stage ^= 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (key + kKeys < tile_.end_key) request(stage ^ 1, key + kKeys);
      attend(stage, key);
    }
    __syncthreads();
    store_states();
    __syncthreads();
    write_results(kKeyWarps);
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int warp() { return threadIdx.x / kWarp; }
  static PACKDOT_DEVICE int key_warp() { return warp() % kKeyWarps; }
  static PACKDOT_DEVICE int first_query() { return warp() / kKeyWarps * 16; }

  /// A run of keys or, from kRuns on, of values.
  PACKDOT_DEVICE std::byte* staged(int stage, int run) const {
    return shared_ + (stage * 2 * kRuns + run) * kRunBytes;
  }

  PACKDOT_DEVICE void request(int stage, int first_key) {
    for (int run = warp(); run < kRuns; run += kThreads / kWarp) {
      const int key = first_key + 16 * run;
      const KeyRows rows = tile_.rows_from(key, 16);
      if (lane() == 0) run_ends_[stage][run] = key + rows.count;
      copy_rows(staged(stage, run), args_.pool.keys, rows);
      copy_rows(staged(stage, kRuns + run), args_.pool.values, rows);
    }
    commit_copies();
  }

  PACKDOT_DEVICE void copy_rows(std::byte* to, const Rows& from, const KeyRows& rows) const {
    const int head_size = args_.pool.head_size;
    if (args_.pool.aligned) return request_run<kHeadSize>(to, from, rows, head_size);
#pragma unroll 1
    for (int i = lane(); i < 16 * kHeadSize; i += kWarp) {
      const int row = i / kHeadSize, col = i % kHeadSize;
      const auto* source = reinterpret_cast<const uint16_t*>(from.row(rows.first + row));
      reinterpret_cast<uint16_t*>(to + row * kKeyPitch)[col] =
          row < rows.count && col < head_size ? source[col] : 0;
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
        mma_f16(scores[run][0], q_.steps[d], k[0], k[1]);
        mma_f16(scores[run][1], q_.steps[d], k[2], k[3]);
      }
    }

    uint32_t weights[kWarpRuns][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto score = [&](int i) -> float& {
        return scores[i / 4][i / 2 % 2][2 * half + i % 2];
      };
#pragma unroll
      for (int i = 0; i < 4 * kWarpRuns; ++i) {
        const int run = first_run + i / 4;
        const int key = first_key + 16 * run + i / 2 % 2 * 8 + lane() % 4 * 2 + i % 2;
        if (key >= min(q_.seen[half], run_ends_[stage][run])) score(i) = -INFINITY;
      }
      const float shrink = softmax_[half].template weigh<4 * kWarpRuns>(q_.to_log2[half], score);
#pragma unroll
      for (auto& sums : sums_) sums[2 * half] *= shrink, sums[2 * half + 1] *= shrink;
#pragma unroll
      for (int i = 0; i < 4 * kWarpRuns; i += 2) {
        weights[i / 4][i % 4 + half] = pack_f16x2(score(i), score(i + 1));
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
      auto* own =
          reinterpret_cast<float2*>(state(key_warp(), first_query() + lane() / 4 + 8 * half));
#pragma unroll
      for (int n = 0; n < kHeadSize / 8; ++n) {
        own[4 * n + lane() % 4] = {sums_[n][2 * half], sums_[n][2 * half + 1]};
      }
      const float total = reduce_lanes<4>(softmax_[half].total, Sum());
      if (lane() % 4 == 0) own[kHeadSize / 2] = {softmax_[half].largest, total};
    }
  }

  /// Merges the states of `parts` key warps. A thread writes four elements of a query's result.
  PACKDOT_DEVICE void write_results(int parts) const {
    constexpr int kQuads = kHeadSize / 4;
    const int head_size = args_.pool.head_size;
    const int col = threadIdx.x % kQuads * 4;
    for (int query = threadIdx.x / kQuads; query < tile_.queries; query += kThreads / kQuads) {
      const auto merged = SoftmaxState::merge<kKeyWarps, kHeadSize>(
          state(0, query), kQueries * kStatePitch, parts, col);
      store_floats(args_.out.y, tile_.result_row(query),
                   int64_t{tile_.head_of(query)} * head_size + col, head_size - col,
                   merged.result());
      if (col == 0) tile_.store_lse(query, merged.largest, merged.total);
    }
  }

  const AttentionArgs& args_;
  std::byte* shared_;
  RunEnds& run_ends_;
  QueryTile<kQueries, kKeys> tile_;

  WarpQueries<kHeadSize> q_;
  RunningSoftmax softmax_[2];
  float sums_[kHeadSize / 8][4] = {};
};

}  // namespace packdot::cuda
