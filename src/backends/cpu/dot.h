// The byte instructions that Highway lacks. A new instruction set needs a section here, no more.
//
// Dot<kWide> sums the products of unsigned codes and signed activations over a run of quads,
// separately in each 32-bit lane. kWide says that codes may exceed 127.
//
//   Activation                 the integer that holds an int8 activation in memory
//   longest_run(peak)          the most weights in a run, given the largest |code - zero|
//   prepare(words)             codes in the form that `add` takes
//   bias(x, count, zero)       the value for `start` that subtracts `zero` from every code of a run
//   add(sum, codes, x, quad)   adds the products with one quad of a run's activations
//   finish(sum, factor(ints))  the sum in 32 bits, times a factor from -128 to 127 for each lane
#pragma once

#include <bit>

#include "backends/cpu/simd.h"

#if defined(PACKDOT_AVX2) || defined(PACKDOT_AVX512)
#include <immintrin.h>
#endif

PACKDOT_SIMD_BEGIN

/// Replaces each byte, which is below 16, by that entry of the table.
HWY_INLINE Words look_up(const uint8_t* table, Words indices) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  uint32_t lanes[kLanes];
  hn::StoreU(indices, kU32, lanes);
  for (uint8_t& byte : std::span(reinterpret_cast<uint8_t*>(lanes), sizeof(lanes))) {
    byte = table[byte];
  }
  return hn::LoadU(kU32, lanes);
#else
  const hn::ScalableTag<uint8_t> bytes;
  return hn::BitCast(
      kU32, hn::TableLookupBytes(hn::LoadDup128(bytes, table), hn::BitCast(bytes, indices)));
#endif
}

HWY_INLINE int32_t sum_of(const int16_t* x, int count) {
  int32_t sum = 0;
  for (int i = 0; i < count; ++i) sum += x[i];
  return sum;
}

/// For a multiple of 16 activations.
HWY_INLINE int32_t sum_of(const int8_t* x, int count) {
#if defined(PACKDOT_AVX2) || defined(PACKDOT_AVX512)
  __m128i sums = _mm_setzero_si128();
  for (int i = 0; i < count; i += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x + i));
    const __m128i raised = _mm_xor_si128(bytes, _mm_set1_epi8(-128));
    sums = _mm_add_epi32(sums, _mm_sad_epu8(raised, _mm_setzero_si128()));
  }
  return _mm_cvtsi128_si32(sums) + _mm_extract_epi32(sums, 2) - 128 * count;
#else
  int32_t sum = 0;
  for (int i = 0; i < count; ++i) sum += x[i];
  return sum;
#endif
}

#if defined(PACKDOT_AVX512) || defined(PACKDOT_NEON)
/// One instruction multiplies bytes and adds them to a 32-bit sum. It is slow to finish, and shares
/// its ports with every other multiplication.
inline constexpr bool kFusedDot = true;
#else
inline constexpr bool kFusedDot = false;
#endif

/// For a word that holds several quads. A compiler would read it again for each, and half of these
/// reads straddle two cache lines if a vector is as long as a line.
HWY_INLINE Words load_once(const uint32_t* from) {
  Words words = hn::LoadU(kU32, from);
#ifdef PACKDOT_AVX512
  asm("" : "+v"(words.raw));
#endif
  return words;
}

#ifdef PACKDOT_AVX512

inline constexpr bool kPairDot = true;

/// Adds the products of each lane's two signed halves with the two numbers at `x`.
HWY_INLINE Ints add_pair(Ints sum, Ints halves, const int16_t* x) {
  return {_mm512_dpwssd_epi32(sum.raw, halves.raw, _mm512_set1_epi32(load_unaligned<int32_t>(x)))};
}

#else

inline constexpr bool kPairDot = false;

#endif

#ifdef PACKDOT_I8MM

/// One instruction multiplies two tokens by two rows, over two quads.
inline constexpr bool kMatrixDot = true;

/// `rows` has eight codes of one row, and then of the other. The low half of `sums` belongs to the
/// first token.
HWY_INLINE Ints add_matrix(Ints sums, Words rows, const int8_t* first, const int8_t* second) {
  const int8x16_t tokens = vcombine_s8(vld1_s8(first), vld1_s8(second));
  asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums.raw) : "w"(tokens), "w"(rows.raw));
  return sums;
}

template <class V>
HWY_INLINE V low_halves(V first, V second) {
  return hn::ConcatLowerLower(hn::DFromV<V>(), second, first);
}
template <class V>
HWY_INLINE V high_halves(V first, V second) {
  return hn::ConcatUpperUpper(hn::DFromV<V>(), second, first);
}

/// From two quads of four rows, to both quads of the low rows and of the high rows.
template <class V>
HWY_INLINE void pair_quads(V& first, V& second) {
  const V low = hn::InterleaveLower(kU32, first, second);
  second = hn::InterleaveUpper(kU32, first, second);
  first = low;
}

#else

inline constexpr bool kMatrixDot = false;

// Only discarded branches name these.
Ints add_matrix(Ints sums, Words rows, const int8_t* first, const int8_t* second);
template <class V>
V low_halves(V first, V second);
template <class V>
V high_halves(V first, V second);
template <class V>
void pair_quads(V& first, V& second);

#endif

#ifdef PACKDOT_AVX2

template <bool kWide>
struct Dot;

/// Keeps two 16-bit sums in each lane. They may wrap around on the way: since the bias is there
/// from the start, only the true result has to fit.
template <>
struct Dot<false> {
  using Activation = int8_t;
  using Codes = Words;
  static constexpr bool kLowered = false;

  static constexpr int longest_run(int peak) {
    return std::bit_floor(2U * INT16_MAX / (127 * peak));
  }

  static HWY_INLINE Codes prepare(Words codes) { return codes; }

  static HWY_INLINE int32_t bias(const int8_t* x, int count, int zero) {
    __m128i sums = _mm_setzero_si128();
    for (int i = 0; i < count; i += 16) {
      const auto* from = reinterpret_cast<const __m128i*>(x + i);
      const __m128i bytes = count == 8 ? _mm_loadl_epi64(from) : _mm_loadu_si128(from);
      sums = _mm_sub_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(static_cast<char>(zero)), bytes));
    }
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
    return _mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_srli_si128(sums, 4)));
  }

  static HWY_INLINE Ints add(Ints sum, Codes codes, const int8_t* x, int quad) {
    const __m256i four = _mm256_set1_epi32(load_unaligned<int32_t>(x + quad * kQuad));
    __m256i result = _mm256_add_epi16(sum.raw, _mm256_maddubs_epi16(codes.raw, four));
    // Otherwise compilers put off the additions, and run out of registers for the products.
    asm("" : "+x"(result));
    return {result};
  }

  static HWY_INLINE Ints factor(Ints values) {
    const __m256i low_half_twice = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13));
    return {_mm256_shuffle_epi8(values.raw, low_half_twice)};
  }

  static HWY_INLINE Ints finish(Ints sum, Ints factor) {
    return {_mm256_madd_epi16(sum.raw, factor.raw)};
  }
  static HWY_INLINE Ints finish(Ints sum) { return finish(sum, {_mm256_set1_epi16(1)}); }
};

/// Whole bytes would saturate maddubs, so both operands are widened to 16 bits. That takes as many
/// instructions as a sum for each nibble would, but half the registers.
template <>
struct Dot<true> {
  using Activation = int16_t;
  struct Codes {
    Words first, second;  ///< pairs of a quad
  };

  static constexpr bool kLowered = false;

  static constexpr int longest_run(int /*peak*/) { return 64; }

  static HWY_INLINE Codes prepare(Words codes) {
    const __m256i first = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1));
    const __m256i second = _mm256_add_epi16(first, _mm256_set1_epi16(2));
    return {{_mm256_shuffle_epi8(codes.raw, first)}, {_mm256_shuffle_epi8(codes.raw, second)}};
  }

  static HWY_INLINE int32_t bias(const int16_t* x, int count, int zero) {
    return -zero * sum_of(x, count);
  }

  static HWY_INLINE Ints add(Ints sum, Codes codes, const int16_t* x, int quad) {
    return add_two(add_two(sum, codes.first, x + quad * kQuad), codes.second, x + quad * kQuad + 2);
  }

  static HWY_INLINE Ints factor(Ints values) { return values; }
  static HWY_INLINE Ints finish(Ints sum, Ints factor) { return sum * factor; }
  static HWY_INLINE Ints finish(Ints sum) { return sum; }

 private:
  static HWY_INLINE Ints add_two(Ints sum, Words codes, const int16_t* x) {
    // Otherwise compilers load the codes again for each token, and the loads set the pace.
    asm("" : "+x"(codes.raw));
    const __m256i two = _mm256_set1_epi32(load_unaligned<int32_t>(x));
    __m256i result = _mm256_add_epi32(sum.raw, _mm256_madd_epi16(codes.raw, two));
    asm("" : "+x"(result));
    return {result};
  }
};

#else

#ifdef PACKDOT_NEON
/// In assembly, because clang before 16 offers the intrinsic only with a -march flag.
template <int kLane>
HWY_INLINE Ints add_lane(Ints sum, Words codes, int8x16_t quads) {
  asm("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum.raw) : "w"(codes.raw), "w"(quads), "i"(kLane));
  return sum;
}
#endif

/// Sums in 32 bits, where no run is too long and no code too wide.
template <bool kWide>
struct Dot {
  using Activation = int8_t;
  using Codes = Words;

  /// Arm's instructions take signed codes, so wide ones are lowered by 128.
  static constexpr bool kLowered = kWide && HWY_ARCH_ARM_A64;

  /// Runs are unrolled, so this only bounds the size of the code.
  static constexpr int longest_run(int /*peak*/) { return kLanes == 16 ? 128 : 32; }

  static HWY_INLINE Codes prepare(Words codes) {
    return kLowered ? codes ^ hn::Set(kU32, 0x80808080) : codes;
  }

  static HWY_INLINE int32_t bias(const int8_t* x, int count, int zero) {
    return ((kLowered ? 128 : 0) - zero) * sum_of(x, count);
  }

  static HWY_INLINE Ints add(Ints sum, Codes codes, const int8_t* x, int quad) {
#ifdef PACKDOT_NEON
    // One load serves four quads.
    const int8x16_t quads = vld1q_s8(x + quad / 4 * 16);
    switch (quad % 4) {
      case 0: return add_lane<0>(sum, codes, quads);
      case 1: return add_lane<1>(sum, codes, quads);
      case 2: return add_lane<2>(sum, codes, quads);
      default: return add_lane<3>(sum, codes, quads);
    }
#elif HWY_ARCH_ARM_A64
    const auto four = vreinterpretq_s8_s32(vdupq_n_s32(load_unaligned<int32_t>(x + quad * kQuad)));
    const int8x16_t bytes = vreinterpretq_s8_u32(codes.raw);
    const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(bytes), vget_low_s8(four)));
    return sum + Ints(vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(bytes, four))));
#elif defined(PACKDOT_AVX512)
    x += quad * kQuad;
    return {_mm512_dpbusd_epi32(sum.raw, codes.raw, _mm512_set1_epi32(load_unaligned<int32_t>(x)))};
#else
    PACKDOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Words code = hn::ShiftRightSame(codes, 8 * i) & hn::Set(kU32, 0xFF);
      sum = sum + hn::BitCast(kI32, code) * hn::Set(kI32, x[quad * kQuad + i]);
    }
    return sum;
#endif
  }

  static HWY_INLINE Ints factor(Ints values) { return values; }
  static HWY_INLINE Ints finish(Ints sum, Ints factor) { return sum * factor; }
  static HWY_INLINE Ints finish(Ints sum) { return sum; }
};

#endif

PACKDOT_SIMD_END
