// The online softmax of a few queries that share a KV head, in two arrangements. Both take keys a
// block at a time with `add`, and give each query's state with `result`.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <span>

#include "backends/cpu/kernels.h"
#include "backends/cpu/multiply.h"
#include "core/math.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN

inline constexpr int kBlockKeys = 32;

struct Queries {
  int count;
  int head_size;
  float scale;
  Row rows[kTileRows];
  int64_t visible[kTileRows];             ///< each query sees the keys before this one
  int64_t hidden[kTileRows] = {};         ///< but not those before this one
  const uint32_t* masks[kTileRows] = {};  ///< as Attention::mask, for all or none

  bool allows(int q, int64_t key) const { return (masks[q][key / 32] >> key % 32 & 1) != 0; }

  /// False only if the masks hide all `keys` from `first` on.
  bool may_see(int64_t first, int keys) const {
    uint32_t any = masks[0] == nullptr ? 1 : 0;
    for (int q = 0; q < count && any == 0; ++q) {
      for (int64_t word = first / 32; 32 * word < first + keys; ++word) any |= masks[q][word];
    }
    return any != 0;
  }

  /// Hides what a query's mask does, among its scores of the `keys` from `first` on.
  void apply_mask(int q, int64_t first, int keys, float* scores, int64_t stride = 1) const {
    for (int key = 0; masks[q] != nullptr && key < keys; ++key) {
      if (!allows(q, first + key)) scores[key * stride] = -HUGE_VALF;
    }
  }
};

/// Consecutive rows of a page, at most kBlockKeys, in the type that `add` is told.
struct KeyBlock {
  const std::byte* keys;
  const std::byte* values;
  int64_t first;  ///< the place in the sequence
  int count;
};

/// Σ exp(score - largest) and the values weighted likewise, which lie `stride` apart.
struct SoftmaxState {
  float largest;
  float total;
  const float* weighted;
  int stride;
};

template <int kHeadSize>
struct SoftmaxMemoryFor {
  float queries[kTileRows * kHeadSize];
  float weighted[kTileRows * kHeadSize];
  float scores[kTileRows * kBlockKeys];
  float widened[kBlockKeys * kHeadSize];
  float largest[kTileRows];
  float totals[kTileRows];

  void reset(int head_size) {
    std::fill_n(weighted, kTileRows * round_up(head_size, 16), 0.0F);
    // Finite, so that a query that has seen no key yet subtracts no infinities.
    std::fill_n(largest, kTileRows, -FLT_MAX);
    std::fill_n(totals, kTileRows, 0.0F);
  }
};

using SoftmaxMemory = SoftmaxMemoryFor<kMaxHeadSize>;

/// Turns one query's next scores, a whole number of vectors, into exp(score - largest), or 0
/// outside `hidden` to `visible`. If they raise `largest`, the query's earlier sums shrink to
/// match.
HWY_INLINE void exponentiate(std::span<float> scores, int64_t hidden, int64_t visible,
                             float& largest, float& total, std::span<float> weighted) {
  std::fill_n(scores.begin(), std::clamp<int64_t>(hidden, 0, visible), -HUGE_VALF);
  std::fill(scores.begin() + visible, scores.end(), -HUGE_VALF);
  const float before = largest;
  Floats lanes = splat(before);
  for (size_t key = 0; key < scores.size(); key += kLanes)
    lanes = hn::Max(lanes, load(&scores[key]));
  const float most = max_of(lanes);
  Floats shares = splat(0);
  for (size_t key = 0; key < scores.size(); key += kLanes) {
    const Floats share = exp_nonpositive(load(&scores[key]) - splat(most));
    store(share, &scores[key]);
    shares = shares + share;
  }
  if (most != before) {
    const Floats decay = exp_nonpositive(splat(before - most));
    for (size_t d = 0; d < weighted.size(); d += kLanes)
      store(load(&weighted[d]) * decay, &weighted[d]);
    total *= hn::GetLane(decay);
    largest = most;
  }
  total += sum_of(shares);
}

/// One query to each lane: both products are matrix multiplications, and the softmax needs no sums
/// across lanes. Takes any head size, and as long for one query as for a full tile.
template <class Memory>
class QueriesInLanes {
  static constexpr int kRows = kRegisters / 4;

 public:
  QueriesInLanes(const Queries& queries, Memory& memory)
      : queries_(queries), memory_(memory), size_(queries.head_size), stride_(round_up(size_, 16)) {
    memory.reset(size_);
    std::fill_n(memory.queries, size_ * kTileRows, 0.0F);
    for (int q = 0; q < queries.count; ++q) {
      copy(queries.rows[q], row_of(memory.widened, size_));
      for (int d = 0; d < size_; ++d)
        memory.queries[d * kTileRows + q] = memory.widened[d] * queries.scale;
    }
  }

  template <DType kType>
  void add(const KeyBlock& block) {
    widen<kType>(block.keys, block.count);
    std::fill_n(memory_.scores, kTileRows * kBlockKeys, 0.0F);
    for (int key = 0; key < block.count; key += kRows) {
      multiply_add<kRows, kPanels>({.a = memory_.widened + key * stride_,
                                    .a_stride = stride_,
                                    .b = memory_.queries,
                                    .b_stride = kTileRows,
                                    .c = memory_.scores + key * kTileRows,
                                    .c_stride = kTileRows,
                                    .depth = size_});
    }
    for (int q = 0; q < queries_.count; ++q) {
      for (int64_t key = std::max<int64_t>(queries_.visible[q] - block.first, 0); key < block.count;
           ++key) {
        memory_.scores[key * kTileRows + q] = -HUGE_VALF;
      }
      for (int64_t key = std::min<int64_t>(queries_.hidden[q] - block.first, block.count);
           key > 0;) {
        memory_.scores[--key * kTileRows + q] = -HUGE_VALF;
      }
      queries_.apply_mask(q, block.first, block.count, memory_.scores + q, kTileRows);
    }
    for (int lane = 0; lane < kTileRows; lane += kLanes) exponentiate(lane, block.count);
    widen<kType>(block.values, block.count);
    for (int d = 0; d < size_; d += kRows) {
      multiply_add<kRows, kPanels>({.a = memory_.widened + d,
                                    .a_stride = 1,
                                    .a_step = stride_,
                                    .b = memory_.scores,
                                    .b_stride = kTileRows,
                                    .c = memory_.weighted + d * kTileRows,
                                    .c_stride = kTileRows,
                                    .depth = block.count});
    }
  }

  SoftmaxState result(int q) const {
    return {memory_.largest[q], memory_.totals[q], memory_.weighted + q, kTileRows};
  }

 private:
  /// Converts rows to f32, and pads them with zeros as far as the products reach.
  template <DType kType>
  void widen(const std::byte* rows, int count) {
    float* const widened = memory_.widened;
    const int64_t size = size_;
    const int64_t stride = stride_;
    for (int key = 0; key < count; ++key) {
      const Row row = {const_cast<std::byte*>(rows) + key * size * size_of(kType), kType, size};
      for (int64_t d = 0; d < stride; d += kLanes) store(row.get(d), widened + key * stride + d);
    }
    std::fill(widened + count * stride, widened + round_up(count, kRows) * stride, 0.0F);
  }

  void exponentiate(int lane, int keys) {
    float* const scores = memory_.scores + lane;
    const Floats before = load(memory_.largest + lane);
    Floats largest = before;
    for (int key = 0; key < keys; ++key) largest = hn::Max(largest, load(scores + key * kTileRows));
    const Floats decay = exp_nonpositive(before - largest);
    Floats total = splat(0);
    for (int key = 0; key < keys; ++key) {
      const Floats share = exp_nonpositive(load(scores + key * kTileRows) - largest);
      store(share, scores + key * kTileRows);
      total = total + share;
    }
    store(largest, memory_.largest + lane);
    store(hn::MulAdd(load(memory_.totals + lane), decay, total), memory_.totals + lane);
    if (hn::AllTrue(kF32, before == largest)) return;
    float* weighted = memory_.weighted + lane;
    for (int d = size_; d > 0; --d, weighted += kTileRows) store(load(weighted) * decay, weighted);
  }

  const Queries& queries_;
  Memory& memory_;
  int size_;
  int stride_;
};

/// The elements of a head lie across the lanes, and the cache is read straight into registers.
/// Quicker for the few queries of decoding.
class HeadsInLanes {
 public:
  static bool suits(int64_t queries, int64_t head_size) {
    return 4 * queries <= 3 * kTileRows && head_size % kLanes == 0;
  }

  HeadsInLanes(const Queries& queries, SoftmaxMemory& memory)
      : queries_(queries), memory_(memory), size_(queries.head_size) {
    memory.reset(size_);
    for (int q = 0; q < queries.count; ++q) {
      for (int d = 0; d < size_; d += kLanes) {
        store(queries.rows[q].get(d) * splat(queries.scale), memory.queries + q * size_ + d);
      }
    }
  }

  template <DType kType>
  void add(const KeyBlock& block) {
    add_from<kType, std::min(4, kTileRows)>(0, block);
  }

  SoftmaxState result(int q) const {
    return {memory_.largest[q], memory_.totals[q], memory_.weighted + q * size_, 1};
  }

 private:
  /// Keys or vectors taken together, so that about eight sums are under way.
  template <int kQueries>
  static constexpr int kAtOnce = kQueries <= 2 ? 4 : 2;

  /// Takes the queries from `first` on, kQueries at a time while that many are left.
  template <DType kType, int kQueries>
  void add_from(int first, const KeyBlock& block) {
    for (; first + kQueries <= queries_.count; first += kQueries)
      add_for<kType, kQueries>(first, block);
    if constexpr (kQueries > 1) add_from<kType, kQueries - 1>(first, block);
  }

  template <DType kType, int kQueries>
  void add_for(int first, const KeyBlock& block) {
    for (int key = 0; key < block.count; key += kAtOnce<kQueries>)
      score<kType, kQueries>(first, block, key);
    for (int q = 0; q < kQueries; ++q) {
      const int64_t visible = queries_.visible[first + q] - block.first;
      queries_.apply_mask(first + q, block.first, block.count, memory_.scores + q * kBlockKeys);
      exponentiate({memory_.scores + q * kBlockKeys, kBlockKeys},
                   queries_.hidden[first + q] - block.first,
                   std::clamp<int64_t>(visible, 0, block.count), memory_.largest[first + q],
                   memory_.totals[first + q],
                   {memory_.weighted + (first + q) * size_, static_cast<size_t>(size_)});
    }
    constexpr int kWidth = kAtOnce<kQueries> * kLanes;
    int d = 0;
    for (; d + kWidth <= size_; d += kWidth)
      weigh<kType, kQueries, kAtOnce<kQueries>>(first, block, d);
    for (; d < size_; d += kLanes) weigh<kType, kQueries, 1>(first, block, d);
  }

  template <DType kType, int kQueries>
  HWY_INLINE void score(int first, const KeyBlock& block, int64_t first_key) {
    constexpr int kKeys = kAtOnce<kQueries>;
    const int64_t row_bytes = 2 * size_;
    // The values are read column by column, which no hardware prefetcher foresees.
    for (int64_t byte = first_key * row_bytes; byte < (first_key + kKeys) * row_bytes;
         byte += kCacheLine) {
      __builtin_prefetch(block.values + byte);
      prefetch_ahead(block.keys + kKeys * row_bytes + byte, kCacheLine);
    }
    const std::byte* keys[kKeys];
    Floats sums[kKeys][kQueries];
    PACKDOT_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      keys[k] = block.keys + std::min<int64_t>(first_key + k, block.count - 1) * row_bytes;
      PACKDOT_UNROLL
      for (Floats& sum : sums[k]) sum = splat(0);
    }
    const float* queries = memory_.queries + first * size_;
    for (int64_t d = 0; d < size_; d += kLanes) {
      PACKDOT_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        const Floats key = load(keys[k] + 2 * d, kType);
        PACKDOT_UNROLL
        for (int q = 0; q < kQueries; ++q)
          sums[k][q] = hn::MulAdd(key, load(queries + q * size_ + d), sums[k][q]);
      }
    }
    PACKDOT_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      PACKDOT_UNROLL
      for (int q = 0; q < kQueries; ++q)
        memory_.scores[q * kBlockKeys + first_key + k] = sum_of(sums[k][q]);
    }
  }

  template <DType kType, int kQueries, int kVectors>
  HWY_INLINE void weigh(int first, const KeyBlock& block, int d) {
    multiply_add<kQueries, kVectors, kType>({.a = memory_.scores,
                                             .a_stride = kBlockKeys,
                                             .b = block.values + 2 * d,
                                             .b_stride = size_,
                                             .c = memory_.weighted + first * size_ + d,
                                             .c_stride = size_,
                                             .depth = block.count});
  }

  const Queries& queries_;
  SoftmaxMemory& memory_;
  int size_;
};

PACKDOT_SIMD_END
