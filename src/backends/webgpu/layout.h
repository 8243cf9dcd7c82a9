// Where a matrix's bits lie in device memory. shaders/weights.wgsl reads them.
//
// A *quad* is rows 2q and 2q + 1 of the matrix's first half, then the same rows of its second half.
// The four are interleaved word by word, so one 16-byte load serves them all and decoding is the
// same vector code for any width. A thread thus holds a gate row and its up row, and any matrix can
// end in SwiGLU. A quad is four runs of 32-bit words:
//   codes    `bits` planes, each with a vector for every *chunk* of 32 columns
//   groups   for each group, the four rows' scale fields, then their offset fields
//   supers   for each super-group, their f16 scales, then their f16 offsets if they have any
//   the four rows' f32 scales
// A grid's codes are instead three runs of *narrow fields*, which fill words from their lowest
// bits: the low bytes of its indices, their high bits, and any signs. So are its groups' scales.
#pragma once

#include <bit>
#include <cstdint>

#include "core/math.h"
#include "formats/scheme.h"

namespace packdot::webgpu {

inline constexpr int kQuadRows = 4;
inline constexpr int kChunk = 32;

/// The widths that a scheme implies. A field of n bytes takes a quad n words.
struct Fields {
  /// Codes of 3, 5 and 6 bits are split in two, so that each part divides a byte. A part of width w
  /// has columns 4j to 4j + 3 in the four bytes of word j · w / 8, at bit j · w % 8: one shift and
  /// one mask give an operand of dot4I8Packed. Dense weights are simply in order.
  int low_bits;
  int high_bits;
  int scale_bytes;  ///< a Sub4 offset lies in the upper half of the scale's byte
  int offset_bytes;
  int super_bytes;

  constexpr explicit Fields(const Scheme& scheme)
      : low_bits(static_cast<int>(std::bit_floor<unsigned>(scheme.bits))),
        high_bits(scheme.bits - low_bits),
        scale_bytes(scheme.scale == ScaleKind::None  ? 0
                    : scheme.scale == ScaleKind::F16 ? 2
                    : scheme.scale == ScaleKind::F32 ? 4
                                                     : 1),
        offset_bytes(scheme.offset == OffsetKind::None || scheme.offset == OffsetKind::Sub4 ? 0
                     : scheme.offset == OffsetKind::F16                                     ? 2
                     : scheme.offset == OffsetKind::ZeroF32                                 ? 4
                                                                                            : 1),
        super_bytes(!scheme.has_supers()                ? 0
                    : scheme.offset == OffsetKind::None ? 2
                                                        : 4) {}
};

/// Places are in words from the start of a quad, and are multiples of 4.
struct QuadLayout {
  QuadLayout(Layout layout, int64_t row_count, int64_t col_count)
      : layout(layout),
        fields(scheme_of(layout.scheme)),
        rows(row_count),
        cols(col_count),
        chunks(ceil_div(cols, kChunk)),
        groups(ceil_div(chunks * kChunk, layout.group)),
        supers(ceil_div(cols, kSuperGroup)),
        groups_at(scheme().has_grid() ? signs_at() + (scheme().grid.signs ? chunks * kQuadRows : 0)
                                      : chunks * scheme().bits * kQuadRows),
        supers_at(
            scheme().has_grid()
                ? groups_at + narrow_words(groups, 4)
                : round_up(groups_at + groups * (fields.scale_bytes + fields.offset_bytes), 4)),
        words(round_up(supers_at + supers * fields.super_bytes, 4) + kQuadRows) {}

  const Scheme& scheme() const { return scheme_of(layout.scheme); }
  static int64_t narrow_words(int64_t count, int bits) {
    return ceil_div(count * bits, 32) * kQuadRows;
  }
  int64_t points() const { return cols / scheme().grid.width; }
  int64_t highs_at() const { return narrow_words(points(), 8); }
  int64_t signs_at() const {
    return highs_at() + narrow_words(points(), scheme().grid.index_bits - 8);
  }
  int64_t half_rows() const { return rows - rows / 2; }
  int64_t quads() const { return ceil_div(half_rows(), 2); }

  Layout layout;
  Fields fields;
  int64_t rows;
  int64_t cols;
  int64_t chunks;
  int64_t groups;
  int64_t supers;
  int64_t groups_at;
  int64_t supers_at;
  int64_t words;
};

}  // namespace packdot::webgpu
