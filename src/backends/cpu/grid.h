// Looks up the points of a grid, which turns a block into words of ordinary codes.
#pragma once

#include <array>

#include "backends/cpu/dot.h"
#include "formats/grids.h"

PACKDOT_SIMD_BEGIN

/// Two lookups share the loads of their table, which would otherwise set the pace.
using TwoWords = std::array<Words, 2>;

/// Replaces each half of a lane by that entry of the table, modulo its size. One more is readable.
template <int kEntries>
HWY_INLINE TwoWords look_up_halves(const uint16_t* table, TwoWords indices) {
#ifdef PACKDOT_AVX512
  // A permute chooses among 64 entries, and a tree of them is quicker than gathers.
  constexpr int kHalf = kEntries / 2;
  const __m512i bit = _mm512_set1_epi16(kHalf);
  if constexpr (kHalf == 64) {
    __m512i parts[4];
    PACKDOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      parts[i] = _mm512_load_si512(table + 32 * i);
      // Or compilers load it for each lookup, from the table or from a copy on the stack.
      asm volatile("" : "+v"(parts[i]));
    }
    PACKDOT_UNROLL
    for (Words& each : indices) {
      const __mmask32 upper = _mm512_test_epi16_mask(each.raw, bit);
      const __mmask32 lower = _mm512_testn_epi16_mask(each.raw, bit);
      each.raw = _mm512_mask2_permutex2var_epi16(parts[0], each.raw, lower, parts[1]);
      each.raw = _mm512_mask2_permutex2var_epi16(parts[2], each.raw, upper, parts[3]);
    }
  } else {
    const TwoWords lower = look_up_halves<kHalf>(table, indices);
    const TwoWords upper = look_up_halves<kHalf>(table + kHalf, indices);
    PACKDOT_UNROLL
    for (int i = 0; i < 2; ++i) {
      indices[i].raw = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices[i].raw, bit),
                                               lower[i].raw, upper[i].raw);
    }
  }
#elif defined(PACKDOT_AVX2)
  const auto gather = [&](Words halves) {
    const Words index = halves & hn::Set(kU32, kEntries - 1);
    return _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), index.raw, 2);
  };
  for (Words& each : indices) {
    const __m256i high = _mm256_slli_epi32(gather(hn::ShiftRight<16>(each)), 16);
    each.raw = _mm256_blend_epi16(gather(each), high, 0xAA);
  }
#else
  for (Words& each : indices) {
    uint32_t lanes[kLanes];
    hn::StoreU(each, kU32, lanes);
    for (uint32_t& lane : lanes)
      lane = table[lane % kEntries] | uint32_t{table[(lane >> 16) % kEntries]} << 16;
    each = hn::LoadU(kU32, lanes);
  }
#endif
  return indices;
}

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
    // Without grid_code, whose calls would pass clang's limit on the steps of a constant.
    constexpr int kBits = 16 / kFields.width;
    for (int index = 0; const uint32_t point : points_of(kId)) {
      uint32_t entry = 0;
      for (int j = 0; j < kFields.width; ++j)
        entry |= (point >> (kBits * j) & ((1U << kBits) - 1)) << (j % 2 * 8 + j / 2 * kBits);
      table[index++] = entry;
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
    TwoWords found = {signs, signs};
    PACKDOT_UNROLL
    for (int pair = 0; pair < kChunkPairs; ++pair) {
      const Words index = indices(stored, chunk, pair);
      if (pair % 2 == 0)
        found = look_up_halves<kPoints>(kTable.data(), {index, indices(stored, chunk, pair + 1)});
      Words word = found[pair % 2];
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
