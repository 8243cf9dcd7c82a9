// The arithmetic of BlockScores. Twice an E2M1 value is an integer, so the products of a group sum
// exactly in bytes, and only the groups are added as floats. FP8 queries are multiplied in f32.
//
// Keys lie one to a lane and queries are broadcast, so a single query fills the vectors too.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "backends/cpu/dot.h"
#include "backends/cpu/fp4.h"
#include "formats/index_blocks.h"
#include "formats/scale_grid.h"
#include "packdot/ops.h"

PACKDOT_SIMD_BEGIN

/// Added to the levels of keys, since the byte instructions want one side unsigned.
inline constexpr int kKeyZero = 12;

/// Turns kLanes records of kFields words, which lie one after another, into a vector for each
/// field.
template <int kFields>
HWY_INLINE void load_records(const std::byte* records, Words (&fields)[kFields]) {
  PACKDOT_UNROLL
  for (int i = 0; i < kFields; ++i) {
    fields[i] = hn::LoadU(kU32, reinterpret_cast<const uint32_t*>(records) + i * kLanes);
  }
#if HWY_TARGET != HWY_SCALAR
  // Each round moves the lowest bit of a word's place to the top.
  PACKDOT_UNROLL
  for (int round = 1; round < kFields; round *= 2) {
    Words next[kFields];
    PACKDOT_UNROLL
    for (int i = 0; i < kFields / 2; ++i) {
      next[i] = hn::ConcatEven(kU32, fields[2 * i + 1], fields[2 * i]);
      next[kFields / 2 + i] = hn::ConcatOdd(kU32, fields[2 * i + 1], fields[2 * i]);
    }
    PACKDOT_UNROLL
    for (int i = 0; i < kFields; ++i) fields[i] = next[i];
  }
#endif
}

/// One head of one query.
struct IndexQuery {
  /// Of every eight elements, the even ones come first: the order in which keys are unpacked.
  static constexpr int place_of(int d) { return d / 8 * 8 + d % 2 * 4 + d % 8 / 2; }

  int64_t visible;  ///< it sees the keys before this one
  float* scores;    ///< its element of y for block 0
};

struct Fp8Query : IndexQuery {
  float values[kIndexSize];

  void unpack(const BlockScores& op, int64_t row, int64_t head) {
    const std::byte* const codes = op.q.codes.row(row) + head * kIndexSize;
    for (int d = 0; d < kIndexSize; ++d) values[place_of(d)] = e4m3_value(codes[d]);
  }
};

struct Fp4Query : IndexQuery {
  static constexpr int kMostGroups = scales_per_vector(Fp4Format::Nvfp4);

  int8_t levels[kIndexSize];
  int32_t biases[kMostGroups];  ///< these take kKeyZero out again
  float scales[kMostGroups];

  void unpack(const BlockScores& op, int64_t row, int64_t head) {
    const ScaleGrid grid(op.q.scales, op.format, op.q.codes.rows);
    const std::byte* const codes = op.q.codes.row(row) + head * kIndexBytes;
    for (int first = 0; first < kIndexSize; first += 8) {
      PACKDOT_UNROLL
      for (int d = 0; d < 8; ++d) levels[first + place_of(d)] = fp4_level(codes, first + d);
    }
    const int size = group_size(op.format.elements);
    for (int group = 0; group * size < kIndexSize; ++group) {
      biases[group] = Dot<false>::bias(levels + group * size, size, kKeyZero);
      scales[group] = half_scale(op.format.elements, grid.scale(row, head, group));
    }
  }
};

/// One head of a page of keys, unpacked into the first-level cache.
template <Fp4Format kFormat>
class IndexBlock {
 public:
  /// A tile's integer and float sums take three quarters of the registers, or half of sixteen.
  static constexpr int kQueries = kRegisters == 32 ? 3 : 2;

  /// `page` counts the heads of the pool. `next` is the one to prefetch.
  void unpack(const IndexBlocks& pool, ScaleLayout layout, int64_t page, int64_t next) {
    for (int key = 0; key < kBlockTokens; key += kLanes) {
      prefetch(pool.codes.row(next) + key * kIndexBytes, kLanes * kIndexBytes);
      prefetch(pool.scales.row(next) + key * kGroups, kLanes * kGroups);
      unpack_codes(pool.codes.row(page) + key * kIndexBytes, key);
    }
    if (layout == ScaleLayout::Public) {
      unpack_public_scales(pool.scales.row(page));
    } else {
      unpack_preordered_scales(pool.scales.row(page));
    }
  }

  /// Each query sees at least key `first`, which is the block's first, and no fewer keys than the
  /// query before. Its result goes `offset` floats past its `scores`.
  template <class Query>
  void score(std::span<const Query> queries, int64_t first, int64_t offset) const {
    score_from<kQueries>(queries, first, offset);
  }

 private:
  using Bytes = Dot<false>;
  static constexpr int kGroups = scales_per_vector(kFormat);
  static constexpr int kGroupSize = group_size(kFormat);
  static constexpr int kQuads = kIndexSize / kQuad;
  static constexpr int kVectors = kRegisters / 8;
  static constexpr int kPanelKeys = kVectors * kLanes;
  static_assert(kGroupSize <= Bytes::longest_run(kKeyZero));

  static constexpr std::array<uint8_t, 16> kRaisedLevels = [] {
    std::array<uint8_t, 16> levels = {};
    for (size_t code = 0; code < levels.size(); ++code) levels[code] = kFp4Levels[code] + kKeyZero;
    return levels;
  }();

  /// The keys of one tile, in the order in which it reads them.
  struct Panel {
    uint32_t quads[kQuads][kPanelKeys];
    float scales[kGroups][kPanelKeys];
  };

  static HWY_INLINE void prefetch(const std::byte* from, int bytes) {
    PACKDOT_UNROLL
    for (int line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(from + line, 0, 2);
  }

  HWY_INLINE void unpack_codes(const std::byte* codes, int key) {
    Words words[kQuads / 2];
    load_records(codes, words);
    Panel& panel = panels_[key / kPanelKeys];
    const Words mask = hn::Set(kU32, 0x0F0F0F0F);
    PACKDOT_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const Words nibbles = quad % 2 == 0 ? words[quad / 2] : hn::ShiftRight<4>(words[quad / 2]);
      hn::StoreU(look_up(kRaisedLevels.data(), nibbles & mask), kU32,
                 panel.quads[quad] + key % kPanelKeys);
    }
  }

  /// `quads` has scales 4 · index to 4 · index + 3 of the keys from `key` on.
  HWY_INLINE void unpack_scales(Words quads, int index, int key) {
    PACKDOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Ints bytes = hn::BitCast(kI32, hn::ShiftRightSame(quads, 8 * i) & hn::Set(kU32, 0xFF));
      store(kFormat == Fp4Format::Mxfp4 ? half_e8m0(bytes) : half_e4m3(bytes),
            panels_[key / kPanelKeys].scales[4 * index + i] + key % kPanelKeys);
    }
  }

  void unpack_public_scales(const std::byte* scales) {
    for (int key = 0; key < kBlockTokens; key += kLanes) {
      Words quads[kGroups / 4];
      load_records(scales + key * kGroups, quads);
      PACKDOT_UNROLL
      for (int index = 0; index < kGroups / 4; ++index) unpack_scales(quads[index], index, key);
    }
  }

  void unpack_preordered_scales(const std::byte* scales) {
    for (int index = 0; index < kGroups / 4; ++index) {
      for (int key = 0; key < 32; key += kLanes, scales += 16 * kLanes) {
        Words quads[4];
        load_records(scales, quads);
        PACKDOT_UNROLL
        for (int i = 0; i < 4; ++i) unpack_scales(quads[i], index, key + 32 * i);
      }
    }
  }

  /// Takes kCount queries at a time while that many are left.
  template <int kCount, class Query>
  void score_from(std::span<const Query> queries, int64_t first, int64_t offset) const {
    for (; queries.size() >= kCount; queries = queries.subspan(kCount)) {
      score_tile<kCount>(queries.data(), first, offset);
    }
    if constexpr (kCount > 1) score_from<kCount - 1>(queries, first, offset);
  }

  template <int kCount, class Query>
  HWY_INLINE void score_tile(const Query* queries, int64_t first, int64_t offset) const {
    const auto seen_by = [&](int q) {
      return static_cast<int32_t>(std::min<int64_t>(queries[q].visible - first, kBlockTokens));
    };
    Floats best[kCount];
    PACKDOT_UNROLL
    for (Floats& each : best) each = splat(-HUGE_VALF);
    for (int key = 0; key < seen_by(kCount - 1); key += kPanelKeys) {
      Floats totals[kCount][kVectors];
      multiply(queries, panels_[key / kPanelKeys], totals);
      PACKDOT_UNROLL
      for (int q = 0; q < kCount; ++q) {
        const int32_t seen = seen_by(q) - key;
        if (HWY_UNLIKELY(seen < kPanelKeys)) hide_from(seen, totals[q]);
        PACKDOT_UNROLL
        for (const Floats total : totals[q]) best[q] = hn::Max(best[q], total);
      }
    }
    PACKDOT_UNROLL
    for (int q = 0; q < kCount; ++q) queries[q].scores[offset] = max_of(best[q]);
  }

  static HWY_INLINE void hide_from(int32_t key, Floats (&totals)[kVectors]) {
    PACKDOT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto seen = hn::Iota(kI32, 0) < hn::Set(kI32, key - v * kLanes);
      totals[v] = hn::IfThenElse(hn::RebindMask(kF32, seen), totals[v], splat(-HUGE_VALF));
    }
  }

  template <int kCount>
  static HWY_INLINE void multiply(const Fp4Query* queries, const Panel& panel,
                                  Floats (&totals)[kCount][kVectors]) {
    PACKDOT_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i) totals[i / kVectors][i % kVectors] = splat(0);
#pragma GCC unroll 1
    for (int64_t group = 0; group < kGroups; ++group) {
      Ints sums[kCount][kVectors];
      PACKDOT_UNROLL
      for (int i = 0; i < kCount * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] = hn::Set(kI32, queries[i / kVectors].biases[group]);
      }
      PACKDOT_UNROLL
      for (int step = 0; step < kQuads / kGroups; ++step) {
        const int64_t quad = group * (kQuads / kGroups) + step;
        PACKDOT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const auto codes = Bytes::prepare(hn::LoadU(kU32, panel.quads[quad] + v * kLanes));
          PACKDOT_UNROLL
          for (int q = 0; q < kCount; ++q) {
            sums[q][v] =
                Bytes::add(sums[q][v], codes, queries[q].levels + group * kGroupSize, step);
          }
        }
      }
      PACKDOT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats key_scales = load(panel.scales[group] + v * kLanes);
        PACKDOT_UNROLL
        for (int q = 0; q < kCount; ++q) {
          // The scales meet first, since a huge one and a tiny one may make a modest score.
          totals[q][v] = hn::MulAdd(hn::ConvertTo(kF32, Bytes::finish(sums[q][v])),
                                    key_scales * splat(queries[q].scales[group]), totals[q][v]);
        }
      }
    }
  }

  template <int kCount>
  static HWY_INLINE void multiply(const Fp8Query* queries, const Panel& panel,
                                  Floats (&totals)[kCount][kVectors]) {
    PACKDOT_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i) totals[i / kVectors][i % kVectors] = splat(0);
#pragma GCC unroll 1
    for (int64_t group = 0; group < kGroups; ++group) {
      Floats sums[kCount][kVectors];
      PACKDOT_UNROLL
      for (int i = 0; i < kCount * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
      for (int64_t d = group * kGroupSize; d < (group + 1) * kGroupSize; ++d) {
        PACKDOT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Words quads = hn::LoadU(kU32, panel.quads[d / kQuad] + v * kLanes);
          const Words raised =
              hn::ShiftRightSame(quads, static_cast<int>(d % kQuad * 8)) & hn::Set(kU32, 0xFF);
          const Floats levels = hn::ConvertTo(kF32, hn::BitCast(kI32, raised)) - splat(kKeyZero);
          PACKDOT_UNROLL
          for (int q = 0; q < kCount; ++q)
            sums[q][v] = hn::MulAdd(levels, splat(queries[q].values[d]), sums[q][v]);
        }
      }
      PACKDOT_UNROLL
      for (int i = 0; i < kCount * kVectors; ++i) {
        const int q = i / kVectors, v = i % kVectors;
        totals[q][v] = hn::MulAdd(sums[q][v], load(panel.scales[group] + v * kLanes), totals[q][v]);
      }
    }
  }

  Panel panels_[kBlockTokens / kPanelKeys];
};

PACKDOT_SIMD_END
