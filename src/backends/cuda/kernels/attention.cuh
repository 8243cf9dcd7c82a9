// Portable flash attention over a page table: an online softmax, whose state each block yields for
// one split of the keys.
#pragma once

#include "backends/cuda/kernels/key_runs.cuh"
#include "backends/cuda/kernels/list_tile.cuh"
#include "backends/cuda/kernels/packed_tile.cuh"
#include "backends/cuda/kernels/page_decoder.cuh"

namespace packdot::cuda {

template <int ShapeIndex, class Args>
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

  PACKDOT_DEVICE AttentionBlock(const Args& args, std::byte* shared, RunEnds& run_ends)
      : args_(args), shared_(shared), run_ends_(run_ends), tile_(args) {}

  PACKDOT_DEVICE void run() {
    if (tile_.queries <= 0) return;
    if (tile_.first_key >= tile_.end_key) return write_results(0);
    if constexpr (kIsPacked<Args>) {
      walk_pages();
    } else {
      walk_runs();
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

  PACKDOT_DEVICE void walk_runs() {
    request(0, tile_.first_key);
    q_.load(tile_, first_query());
#pragma unroll 1
    for (int key = tile_.first_key, stage = 0; key < tile_.end_key; key += kKeys, stage ^= 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (key + kKeys < tile_.end_key) request(stage ^ 1, key + kKeys);
      attend(stage, key, [&](int run, int seen) { return min(seen, run_ends_[stage][run]) - key; });
    }
  }

  /// Pages arrive in stage 1 as they are stored, and are decoded into stage 0. Half of the warps
  /// take the keys, and half the values. A page that has no room there is decoded from global
  /// memory.
  PACKDOT_DEVICE void walk_pages() {
    constexpr int kHalf = kThreads / 2;
    static_assert(kKeys == kCodedPageTokens);
    const bool keys = threadIdx.x < kHalf;
    const PageSide& side = keys ? args_.packed.keys : args_.packed.values;
    const Rows& exact = keys ? args_.pool.keys : args_.pool.values;
    constexpr int kRoom = kAttentionShapes[ShapeIndex].second_bytes();
    std::byte* arrivals = staged(1, 0) + (keys ? 0 : kRoom);
    const auto page_of = [&](const BoxSource& from) {
      return from.packed ? side.pages.row(from.place) : exact.row(int64_t{from.place} * kKeys);
    };
    const auto bytes_of = [&](const BoxSource& from) {
      return from.packed ? side.reading.bytes : kKeys * 2 * kHeadSize;
    };
    const auto request_page = [&](const BoxSource& from) {
      const std::byte* page = page_of(from);
      const int bytes = bytes_of(from) <= kRoom ? bytes_of(from) : 0;
      for (int at = threadIdx.x % kHalf * 16; at < bytes; at += kHalf * 16) {
        copy_async(arrivals + at, page + at, at < bytes - from.gap * 2 * kHeadSize);
      }
      commit_copies();
    };

    BoxSource next = tile_.box_at(tile_.first_key);
    request_page(next);
    q_.load(tile_, first_query());
#pragma unroll 1
    for (int key = tile_.first_key; key < tile_.end_key; key += kKeys) {
      const BoxSource from = next;
      next = tile_.box_at(key + kKeys);
      wait_for_copies<0>();
      __syncthreads();
      const PageDecoder<kHeadSize, RunRows<kHeadSize>, kHalf / kWarp> decoder(
          staged(0, keys ? 0 : kRuns));
      const std::byte* page = bytes_of(from) <= kRoom ? arrivals : page_of(from);
      if (from.packed) {
        decoder.fill(side, page_of(from), page);
      } else {
        decoder.copy_halves(page, kKeys - from.gap);
      }
      __syncthreads();
      if (key + kKeys < tile_.end_key) request_page(next);
      attend(0, key,
             [&](int, int seen) { return min(tile_.seen_from(key, seen), kKeys - from.gap); });
    }
  }

  PACKDOT_DEVICE void request(int stage, int first_key) {
    for (int run = warp(); run < kRuns; run += kThreads / kWarp) {
      const int key = first_key + 16 * run;
      const KeyRows rows = tile_.rows_from(key, 16);
      if (lane() == 0) run_ends_[stage][run] = key + rows.count;
      copy_rows(staged(stage, run), true, rows);
      copy_rows(staged(stage, kRuns + run), false, rows);
    }
    commit_copies();
  }

  PACKDOT_DEVICE void copy_rows(std::byte* to, bool keys, const KeyRows& rows) const {
    const PagePool& pool = args_.pool;
    if (!pool.aligned) return RunReader<kHeadSize>(pool, keys, rows).fill_elements(to);
    request_run<kHeadSize>(to, keys ? pool.keys : pool.values, rows, pool.head_size);
  }

  /// In a run, a query that sees `seen` keys in all sees those of the stage before `end(run,
  /// seen)`.
  template <class End>
  PACKDOT_DEVICE void attend(int stage, int first_key, End end) {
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

    const auto key_of = [&](int i) {
      return 16 * (first_run + i / 4) + i / 2 % 2 * 8 + lane() % 4 * 2 + i % 2;
    };
    uint32_t weights[kWarpRuns][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto score = [&](int i) -> float& {
        return scores[i / 4][i / 2 % 2][2 * half + i % 2];
      };
#pragma unroll
      for (int i = 0; i < 4 * kWarpRuns; ++i) {
        if (key_of(i) >= end(first_run + i / 4, q_.seen[half])) score(i) = -INFINITY;
      }
      if (const int hidden = tile_.hidden_from(first_key, q_.seen[half]); hidden > 0) {
#pragma unroll
        for (int i = 0; i < 4 * kWarpRuns; ++i) {
          if (key_of(i) < hidden) score(i) = -INFINITY;
        }
      }
      if (args_.mask) {
        const uint64_t allowed =
            tile_.template allowed<kKeys>(first_query() + lane() / 4 + 8 * half, first_key);
#pragma unroll
        for (int i = 0; i < 4 * kWarpRuns; ++i) {
          if ((allowed >> key_of(i) & 1) == 0) score(i) = -INFINITY;
        }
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
      auto merged = SoftmaxState::merge<kKeyWarps, kHeadSize>(state(0, query),
                                                              kQueries * kStatePitch, parts, col);
      const float shrink = add_sink(tile_.sink_of(query), merged.largest, merged.total);
      store_floats(args_.out.y, tile_.result_row(query),
                   int64_t{tile_.head_of(query)} * head_size + col, head_size - col,
                   merged.result(shrink));
      if (col == 0) tile_.store_lse(query, merged.largest, merged.total);
    }
  }

  const Args& args_;
  std::byte* shared_;
  RunEnds& run_ends_;
  std::conditional_t<std::is_same_v<Args, ListedAttentionArgs>, ListTile<kQueries, kKeys>,
                     TileFor<Args, kQueries, kKeys>>
      tile_;

  WarpQueries<kHeadSize> q_;
  OnlineSoftmax softmax_[2];
  float sums_[kHeadSize / 8][4] = {};
};

}  // namespace packdot::cuda
