// The inner loops of PageReader. A decoder turns the bytes of a strip, which is four vectors' worth
// of one row, into floats; each of the two loops serves every decoder. Where a group is too short
// for that, as 32 codes are with AVX-512, the halves of each vector come from two rows.
//
// A lane takes four neighbouring codes, so vector i of a strip holds its columns i, i + 4, and so
// on. That spares all shuffles in the loops: the short float operands are reordered instead.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/page_reader.h"
#include "core/math.h"

PACKDOT_SIMD_BEGIN

inline constexpr int kChunkRows = 128;

/// Up to kChunkRows rows of a page, all in one segment. A value is scale · decoded + bias.
struct Chunk {
  const std::byte* data;
  int64_t row_stride;
  int64_t group_stride;
  ptrdiff_t to_next_page;
  int rows;
  int groups;
  int group;
  /// Both [groups, kChunkRows], with zeros after the rows.
  const float* scales;
  const float* biases;
  const std::byte* tables;
  int64_t table_stride;  ///< bytes from one group's table to the next
};

/// The next page is a whole page's work away, so the second-level cache is near enough.
HWY_INLINE void prefetch_page(const std::byte* line) { __builtin_prefetch(line, 0, 2); }

#if HWY_TARGET != HWY_SCALAR

template <int kWidth>
using FloatTag = hn::CappedTag<float, kWidth>;
template <int kWidth>
using IntTag = hn::CappedTag<int32_t, kWidth>;
template <int kWidth>
using Strip = std::array<hn::Vec<FloatTag<kWidth>>, 4>;

/// Codes 4j to 4j + 3 in the low bits of lane j, and anything above them.
template <int kBits, int kWidth>
HWY_INLINE hn::Vec<IntTag<kWidth>> load_quads(const std::byte* from) {
  const IntTag<kWidth> ints;
  if constexpr (kBits == 8) {
    return hn::LoadU(ints, reinterpret_cast<const int32_t*>(from));
  } else if constexpr (kBits != 3) {
    using Quad = std::conditional_t<kBits == 4, uint16_t, uint8_t>;
    const hn::Rebind<Quad, IntTag<kWidth>> quads;
    return hn::PromoteTo(ints, hn::LoadU(quads, reinterpret_cast<const Quad*>(from)));
  } else if constexpr (kWidth == 16) {
    return hn::Combine(ints, load_quads<3, 8>(from + 12), load_quads<3, 8>(from));
  } else {
    // Lane j starts at bit 12j: in byte 3j / 2, and for odd j half a byte in.
    static constexpr uint32_t kPairs[] = {0x100, 0x201, 0x403, 0x504, 0x706, 0x807, 0xA09, 0xB0A};
    static constexpr uint32_t kShifts[] = {0, 4, 0, 4, 0, 4, 0, 4};
    const hn::RebindToUnsigned<IntTag<kWidth>> words;
    const auto bytes = hn::LoadDup128(words, reinterpret_cast<const uint32_t*>(from));
    const auto pairs = hn::TableLookupBytes(bytes, hn::LoadU(words, kPairs));
    return hn::BitCast(ints, pairs >> hn::LoadU(words, kShifts));
  }
}

/// What the decoders of codes have in common.
template <int kBits, int kStripRows>
struct Codes {
  static constexpr int kRows = kStripRows;
  static constexpr int kBytes = kLanes / kRows * kBits / 2;  ///< in one row
  static constexpr bool kInterleaved = true;

  static HWY_INLINE Ints quads_at(const std::byte* row, const std::byte* second_row) {
    if constexpr (kRows == 1) {
      return load_quads<kBits, kLanes>(row);
    } else {
      return hn::Combine(kI32, load_quads<kBits, kLanes / kRows>(second_row),
                         load_quads<kBits, kLanes / kRows>(row));
    }
  }
};

/// Codes that stand for themselves. Each is masked where it lies, and `weight` undoes that.
template <int kBits, int kRows>
struct Levels : Codes<kBits, kRows> {
  static constexpr float weight(int i) { return i * kBits == 24 ? 1 : 1.0F / (1 << i * kBits); }

  explicit Levels(const std::byte* /*table*/) {}

  HWY_INLINE Strip<kLanes> operator()(const std::byte* row, const std::byte* second_row) const {
    const Ints quads = this->quads_at(row, second_row);
    Strip<kLanes> strip;
    PACKDOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      // In place, the top byte would read as signed.
      const Ints code = i * kBits == 24
                            ? hn::ShiftRight<24>(quads) & hn::Set(kI32, 0xFF)
                            : quads & hn::Set(kI32, ((1 << kBits) - 1) << (i * kBits % 24));
      strip[i] = hn::ConvertTo(kF32, code);
    }
    return strip;
  }
};

/// Codes that index a table, which is held in registers.
template <int kBits, int kRows>
class Lookup : public Codes<kBits, kRows> {
 public:
  static constexpr float weight(int /*i*/) { return 1; }

  explicit Lookup(const std::byte* table) {
    std::byte padded[2 * kParts * kLanes];
    for (size_t i = 0; i < sizeof(padded); i += 2 << kBits)
      std::copy_n(table, 2 << kBits, padded + i);
    for (int i = 0; i < kParts; ++i) parts_[i] = load(padded + 2 * i * kLanes, DType::F16);
  }

  HWY_INLINE Strip<kLanes> operator()(const std::byte* row, const std::byte* second_row) const {
    const Ints quads = this->quads_at(row, second_row);
    return {find(quads), find(hn::ShiftRight<kBits>(quads)), find(hn::ShiftRight<2 * kBits>(quads)),
            find(hn::ShiftRight<3 * kBits>(quads))};
  }

 private:
  static constexpr int kParts = std::max((1 << kBits) / kLanes, 1);

  /// Looks among `kCount` registers, starting with `kFirst`.
  template <int kFirst = 0, int kCount = kParts>
  HWY_INLINE Floats find(Ints code) const {
    if constexpr (kCount == 1) {
      // A short table is repeated to fill the register, and x86 ignores the higher bits of an
      // index.
#if HWY_TARGET <= HWY_AVX2
      return hn::TableLookupLanes(parts_[kFirst], {code.raw});
#else
      return hn::TableLookupLanes(parts_[kFirst],
                                  hn::IndicesFromVec(kF32, code & hn::Set(kI32, kLanes - 1)));
#endif
    } else {
      constexpr int kHalf = kCount / 2;
      const auto upper = hn::RebindMask(kF32, hn::TestBit(code, hn::Set(kI32, kHalf * kLanes)));
      return hn::IfThenElse(upper, find<kFirst + kHalf, kHalf>(code), find<kFirst, kHalf>(code));
    }
  }

  Floats parts_[kParts];
};

/// The elements of an escape page, in their own order.
template <EscapeType kType>
struct Numbers {
  static constexpr int kRows = 1;
  static constexpr int kBytes = 4 * kLanes * kv::element_bytes(kType);
  static constexpr bool kInterleaved = false;

  static constexpr float weight(int /*i*/) { return 1; }

  explicit Numbers(const std::byte* /*table*/) {}

  HWY_INLINE Strip<kLanes> operator()(const std::byte* row, const std::byte* /*second_row*/) const {
    Strip<kLanes> strip;
    PACKDOT_UNROLL
    for (int i = 0; i < 4; ++i, row += kBytes / 4) {
      strip[i] = kType == EscapeType::Int8
                     ? hn::ConvertTo(kF32, load_ints<int8_t>(row))
                     : load(row, kType == EscapeType::F16 ? DType::F16 : DType::F32);
    }
    return strip;
  }
};

/// Multiplies `in` by one group's scales, and returns its product with the group's biases.
HWY_INLINE float scale_factors(const Chunk& chunk, int group, const float* in, float* scaled) {
  const float* const scales = chunk.scales + group * kChunkRows;
  const float* const biases = chunk.biases + group * kChunkRows;
  Floats shift = splat(0);
  for (int row = 0, rows = chunk.rows; row < rows; row += kLanes) {
    const Floats factor = load(in + row);
    store(factor * load(scales + row), scaled + row);
    shift = hn::MulAdd(factor, load(biases + row), shift);
  }
  return sum_of(shift);
}

template <int kWidth, bool kInterleaved>
HWY_INLINE void add_strip(Strip<kWidth> strip, float* to) {
  const FloatTag<kWidth> floats;
  if constexpr (kInterleaved) {
    float ordered[4 * kWidth];
    hn::StoreInterleaved4(strip[0], strip[1], strip[2], strip[3], floats, ordered);
    for (int i = 0; i < 4; ++i) strip[i] = hn::LoadU(floats, ordered + i * kWidth);
  }
  for (int i = 0; i < 4; ++i, to += kWidth)
    hn::StoreU(hn::LoadU(floats, to) + strip[i], floats, to);
}

template <class Decoder>
class StripLoops {
  static constexpr int kRows = Decoder::kRows;
  static constexpr int kWidth = kLanes / kRows;
  static constexpr int kColumns = 4 * kWidth;
  static constexpr FloatTag<kWidth> kTag = {};

 public:
  /// out[q][row] += Σ in[q][col] · value[row][col]
  static PageLoop dot() {
    return {{dot_for<1>, dot_for<2>, dot_for<kQueriesAtOnce - 1>, dot_for<kQueriesAtOnce>}};
  }

  /// out[q][col] += Σ in[q][row] · value[row][col]
  static PageLoop combine() {
    return {{combine_for<1>, combine_for<2>, combine_for<kQueriesAtOnce - 1>,
             combine_for<kQueriesAtOnce>}};
  }

 private:
  /// A last row without a partner is read twice, and the scale after it is 0.
  static HWY_INLINE Strip<kLanes> decode(const Decoder& decoder, const Chunk& chunk,
                                         const std::byte* from, int row) {
    PACKDOT_UNROLL
    for (int line = 0; line < Decoder::kBytes; line += kCacheLine)
      prefetch_page(from + chunk.to_next_page + line);
    return decoder(from, from + (row + 1 < chunk.rows ? chunk.row_stride : 0));
  }

  /// Gives each row's lanes that row's factor. It may read a whole vector.
  static HWY_INLINE Floats spread(const float* factors) {
    if constexpr (kRows == 1) return splat(*factors);
    const Ints rows = hn::ShiftRight<std::countr_zero(unsigned{kWidth})>(hn::Iota(kI32, 0));
    return hn::TableLookupLanes(load(factors), hn::IndicesFromVec(kF32, rows));
  }

  static HWY_INLINE Floats for_each_row(hn::Vec<FloatTag<kWidth>> part) {
    if constexpr (kRows == 1) {
      return part;
    } else {
      return hn::Combine(kF32, part, part);
    }
  }

  static HWY_INLINE hn::Vec<FloatTag<kWidth>> sum_of_rows(Floats parts) {
    if constexpr (kRows == 1) {
      return parts;
    } else {
      return hn::LowerHalf(kTag, parts) + hn::UpperHalf(kTag, parts);
    }
  }

  static HWY_INLINE Strip<kWidth> load_in_strip_order(const float* from) {
    Strip<kWidth> strip;
    if constexpr (Decoder::kInterleaved) {
      hn::LoadInterleaved4(kTag, from, strip[0], strip[1], strip[2], strip[3]);
    } else {
      for (int i = 0; i < 4; ++i) strip[i] = hn::LoadU(kTag, from + i * kWidth);
    }
    return strip;
  }

  /// Adds up each of `rows` runs of kWidth floats. Halving them all together takes three
  /// instructions a run, where a sum across lanes would take eight.
  static HWY_INLINE void add_run_sums(float* runs, int rows, float* to) {
    for (int size = rows * kWidth / 2; size >= rows; size /= 2) {
      for (int i = 0; i < size; i += kLanes) {
        const Floats low = load(runs + 2 * i);
        const Floats high = load(runs + 2 * i + kLanes);
        store(hn::ConcatEven(kF32, high, low) + hn::ConcatOdd(kF32, high, low), runs + i);
      }
    }
    for (int i = 0; i < rows; i += kLanes) store(load(to + i) + load(runs + i), to + i);
  }

  template <int kQueries>
  static void dot_for(const Chunk chunk, Vectors in, Vectors out) {
    const auto padded_rows = static_cast<int>(round_up(chunk.rows, kLanes));
    HWY_ALIGN float runs[kQueries][kChunkRows * kWidth];
    for (auto& run : runs) {
      for (int i = 0; i < padded_rows * kWidth; i += kLanes) store(splat(0), run + i);
    }
    for (int group = 0; group < chunk.groups; ++group) {
      const Decoder decoder(chunk.tables + group * chunk.table_stride);
      const float* const scales = chunk.scales + group * kChunkRows;
      const float* const biases = chunk.biases + group * kChunkRows;
      for (int strip = 0; strip < chunk.group / kColumns; ++strip) {
        Strip<kLanes> factors[kQueries];
        PACKDOT_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          const Strip<kWidth> own =
              load_in_strip_order(in[q] + group * chunk.group + strip * kColumns);
          const Floats total =
              splat(hn::GetLane(hn::SumOfLanes(kTag, (own[0] + own[1]) + (own[2] + own[3]))));
          for (int row = 0; row < padded_rows; row += kLanes)
            store(hn::MulAdd(total, load(biases + row), load(out[q] + row)), out[q] + row);
          PACKDOT_UNROLL
          for (int i = 0; i < 4; ++i)
            factors[q][i] = for_each_row(own[i]) * splat(Decoder::weight(i));
        }
        const std::byte* from = chunk.data + group * chunk.group_stride + strip * Decoder::kBytes;
        for (int row = 0; row < chunk.rows; row += kRows, from += kRows * chunk.row_stride) {
          const Strip<kLanes> values = decode(decoder, chunk, from, row);
          const Floats scale = spread(scales + row);
          PACKDOT_UNROLL
          for (int q = 0; q < kQueries; ++q) {
            Floats sum = values[0] * factors[q][0];
            PACKDOT_UNROLL
            for (int i = 1; i < 4; ++i) sum = hn::MulAdd(values[i], factors[q][i], sum);
            float* const run = runs[q] + row * kWidth;
            store(hn::MulAdd(sum, scale, load(run)), run);
          }
        }
      }
    }
    for (int q = 0; q < kQueries; ++q) add_run_sums(runs[q], padded_rows, out[q]);
  }

  template <int kQueries>
  static void combine_for(const Chunk chunk, Vectors in, Vectors out) {
    for (int group = 0; group < chunk.groups; ++group) {
      const Decoder decoder(chunk.tables + group * chunk.table_stride);
      HWY_ALIGN float factors[kQueries][kChunkRows + kLanes];
      float shifts[kQueries];
      PACKDOT_UNROLL
      for (int q = 0; q < kQueries; ++q) shifts[q] = scale_factors(chunk, group, in[q], factors[q]);
      for (int strip = 0; strip < chunk.group / kColumns; ++strip) {
        Strip<kLanes> sums[kQueries];
        PACKDOT_UNROLL
        for (Strip<kLanes>& own : sums) own.fill(splat(0));
        const std::byte* from = chunk.data + group * chunk.group_stride + strip * Decoder::kBytes;
        for (int row = 0; row < chunk.rows; row += kRows, from += kRows * chunk.row_stride) {
          const Strip<kLanes> values = decode(decoder, chunk, from, row);
          PACKDOT_UNROLL
          for (int q = 0; q < kQueries; ++q) {
            const Floats factor = spread(factors[q] + row);
            PACKDOT_UNROLL
            for (int i = 0; i < 4; ++i) sums[q][i] = hn::MulAdd(factor, values[i], sums[q][i]);
          }
        }
        PACKDOT_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          Strip<kWidth> values;
          PACKDOT_UNROLL
          for (int i = 0; i < 4; ++i) {
            values[i] = hn::MulAdd(sum_of_rows(sums[q][i]), hn::Set(kTag, Decoder::weight(i)),
                                   hn::Set(kTag, shifts[q]));
          }
          add_strip<kWidth, Decoder::kInterleaved>(values,
                                                   out[q] + group * chunk.group + strip * kColumns);
        }
      }
    }
  }
};

#endif

PACKDOT_SIMD_END
