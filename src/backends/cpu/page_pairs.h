// StripLoops::combine for affine codes of up to 4 bits, with the factors rounded to 16 bits. One
// instruction then multiplies two rows, and no code is converted to a float.
#pragma once

#include <algorithm>

#include "backends/cpu/page_strips.h"

#if defined(PACKDOT_AVX2) || defined(PACKDOT_AVX512)
#include <immintrin.h>

PACKDOT_SIMD_BEGIN

/// Multiplies the two 16-bit halves of each lane, and adds both products to the sum. With
/// intrinsics, g++ would copy every sum to another register and back in each turn of the loop.
template <class Vector>
HWY_INLINE void add_products(Vector a, Vector b, Vector& sum) {
#ifdef PACKDOT_AVX512
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  asm("vpaddd %1, %0, %0" : "+x"(sum.raw) : "x"(_mm256_madd_epi16(a.raw, b.raw)));
#endif
}

/// Needs an even number of rows in the page.
template <int kBits, int kWidth>
class PairLoop {
  static constexpr int kColumns = 4 * kWidth;
  static constexpr int kBytes = kWidth * kBits / 2;
  static constexpr FloatTag<kWidth> kTag = {};
  static constexpr IntTag<kWidth> kInts = {};
  using Pairs = hn::Vec<IntTag<kWidth>>;

 public:
  static PageLoop combine() {
    return {{combine_for<1>, combine_for<2>, combine_for<kQueriesAtOnce - 1>,
             combine_for<kQueriesAtOnce>}};
  }

 private:
  /// The quads of one row in the low halves of the lanes, and those of the next in the high halves.
  static HWY_INLINE Pairs load_pairs(const std::byte* from, int64_t row_stride) {
    const hn::Repartition<int16_t, IntTag<kWidth>> halves;
    const Pairs low = load_quads<kBits, kWidth>(from);
    const Pairs high = hn::ShiftLeft<16>(load_quads<kBits, kWidth>(from + row_stride));
    if constexpr (kBits != 3) return low | high;
    return hn::BitCast(kInts, hn::OddEven(hn::BitCast(halves, high), hn::BitCast(halves, low)));
  }

  /// Rounds `count` floats to multiples of the step that it returns.
  static HWY_INLINE float round_factors(const float* factors, int count, int16_t* to) {
    Floats most = splat(0x1p-100F);
    for (int i = 0; i < count; i += kLanes) most = hn::Max(most, hn::Abs(load(factors + i)));
    const float step = max_of(most) * (1.0F / INT16_MAX);
    const Floats inverse = splat(1 / step);
    const Narrow<int16_t> shorts;
    for (int i = 0; i < count; i += kLanes)
      hn::Store(hn::DemoteTo(shorts, hn::NearestInt(load(factors + i) * inverse)), shorts, to + i);
    return step;
  }

  template <int kQueries>
  static void combine_for(const Chunk chunk, Vectors in, Vectors out) {
    // Odd codes are masked where they lie, which a chunk's sums just have room for.
    constexpr int kMask = (1 << kBits) - 1;
    static_assert(int64_t{kMask << kBits} * INT16_MAX * kChunkRows <= INT32_MAX);
    const Pairs masks[2] = {hn::Set(kInts, kMask * 0x10001),
                            hn::Set(kInts, (kMask << kBits) * 0x10001)};
    for (int group = 0; group < chunk.groups; ++group) {
      HWY_ALIGN int16_t factors[kQueries][kChunkRows];
      float steps[kQueries];
      float shifts[kQueries];
      PACKDOT_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        HWY_ALIGN float exact[kChunkRows];
        shifts[q] = scale_factors(chunk, group, in[q], exact);
        steps[q] = round_factors(exact, chunk.rows, factors[q]);
      }
      for (int strip = 0; strip < chunk.group / kColumns; ++strip) {
        Pairs sums[kQueries][4];
        PACKDOT_UNROLL
        for (int i = 0; i < 4 * kQueries; ++i) sums[i / 4][i % 4] = hn::Zero(kInts);
        const std::byte* from = chunk.data + group * chunk.group_stride + strip * kBytes;
        for (int row = 0; row < chunk.rows; row += 2, from += 2 * chunk.row_stride) {
          prefetch_page(from + chunk.to_next_page);
          Pairs pairs = load_pairs(from, chunk.row_stride);
          Pairs factor[kQueries];
          PACKDOT_UNROLL
          for (int q = 0; q < kQueries; ++q)
            factor[q] = hn::Set(kInts, load_unaligned<int32_t>(factors[q] + row));
          PACKDOT_UNROLL
          for (int i = 0; i < 4; ++i) {
            if (i == 2) pairs = hn::ShiftRight<2 * kBits>(pairs);
            const Pairs codes = pairs & masks[i % 2];
            PACKDOT_UNROLL
            for (int q = 0; q < kQueries; ++q) add_products(codes, factor[q], sums[q][i]);
          }
        }
        PACKDOT_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          Strip<kWidth> values;
          PACKDOT_UNROLL
          for (int i = 0; i < 4; ++i) {
            const float step = i % 2 == 0 ? steps[q] : steps[q] / (1 << kBits);
            values[i] = hn::MulAdd(hn::ConvertTo(kTag, sums[q][i]), hn::Set(kTag, step),
                                   hn::Set(kTag, shifts[q]));
          }
          add_strip<kWidth, true>(values, out[q] + group * chunk.group + strip * kColumns);
        }
      }
    }
  }
};

PACKDOT_SIMD_END

#endif
