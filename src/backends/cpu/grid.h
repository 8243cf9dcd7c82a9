// Looks up the points of a grid, which turns a block into words of ordinary codes.
#pragma once

#include <array>

#include "backends/cpu/dot.h"
#include "formats/grids.h"

PACKDOT_SIMD_BEGIN

template <SchemeId kId>
class GridBlock {
  static constexpr Scheme kScheme = scheme_of(kId);
  static constexpr GridFields kFields{kScheme.grid};
  static constexpr int kChunks = kSuperGroup / kChunk;
  static constexpr int kChunkPairs = kFields.pairs / kChunks;
  static constexpr int kPoints = points_of(kId).size();

  /// The even weights are in the low byte. The last entry lets a gather read whole words.
  alignas(kCacheLine) static constexpr auto kTable = [] {
    std::array<uint16_t, kPoints + 1> table{};
    for (int index = 0; index < kPoints; ++index) {
      for (int j = 0; j < kFields.width; ++j)
        table[index] |= grid_code(kId, index, j) << (j % 2 * 8 + j / 2 * (16 / kFields.width));
    }
    return table;
  }();

 public:
  static HWY_INLINE void look_up(const uint32_t* stored, uint32_t* codes) {
    constexpr int kUnrolled = 16 / kChunkPairs / std::max(kFields.high_bits, 4);
    _Pragma("GCC unroll 1") for (int first = 0; first < kChunks; first += kUnrolled) {
      PACKDOT_UNROLL
      for (int i = 0; i < kUnrolled; ++i)
        look_up_chunk(stored, first + i, codes + (first + i) * kScheme.bits * kLanes);
    }
  }

 private:
  static HWY_INLINE Words halves(uint32_t value) { return hn::Set(kU32, value * 0x10001); }

  static HWY_INLINE Words indices(const uint32_t* stored, int chunk, int own) {
    const Words both = hn::LoadU(kU32, stored + (chunk * kChunkPairs / 2 + own / 2) * kLanes);
    const Words low = (own % 2 == 0 ? both : hn::ShiftRight<8>(both)) & halves(0xFF);
    if constexpr (kFields.high_bits == 0) return low;
    const int bit = chunk * kChunkPairs * kFields.high_bits;
    const Words high =
        hn::ShiftRightSame(hn::LoadU(kU32, stored + (kFields.highs + bit / 16) * kLanes), bit % 16);
    return low | (hn::ShiftLeftSame(high, 8 - own * kFields.high_bits) &
                  halves(((1 << kFields.high_bits) - 1) << 8));
  }

  static HWY_INLINE void look_up_chunk(const uint32_t* stored, int chunk, uint32_t* codes) {
    Words signs = hn::Zero(kU32);
    if constexpr (kScheme.grid.signs)
      signs = hn::LoadU(kU32, stored + (kFields.signs + chunk) * kLanes);
    PACKDOT_UNROLL
    for (int pair = 0; pair < kChunkPairs; ++pair) {
      const Words index = indices(stored, chunk, pair);
      Words word = look_up_halves<kPoints>(kTable.data(), index);
      if constexpr (kScheme.bits == 4)
        word = word | (hn::ShiftLeftSame(signs, 3 - pair) & halves(0x8888));
      if constexpr (!kScheme.grid.signs) {
        const Words top = hn::ShiftRight<kScheme.grid.index_bits - 1>(index) & halves(1);
        signs = signs | top * hn::Set(kU32, 0x0F0F << (4 * pair));
      }
      hn::StoreU(word, kU32, codes + pair * kLanes);
    }
    if constexpr (kScheme.bits == 3) hn::StoreU(signs, kU32, codes + kChunkPairs * kLanes);
  }
};

PACKDOT_SIMD_END
