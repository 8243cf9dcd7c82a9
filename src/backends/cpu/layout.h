// How weights lie in memory. The same layout serves every batch size.
//
// Rows are interleaved in panels one vector tall, a row to each 32-bit lane. Kernels therefore
// broadcast activations, and never add across lanes. A panel is a series of blocks: a group, or a
// super-group where the scheme has them. A block is a series of fields, and each field holds one
// value for every row of the panel:
//
//   super scale, super offset, scale of each group, offset of each group, words of codes
//
// A dense panel has just one field for each column. GridFields has the words of a grid.
//
// Kernels work on tiles of two panels. The first panels of all tiles come before the second ones,
// because a core reads two distant streams from memory faster than one.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "formats/unpack.h"
#include "ops/backend.h"

namespace packdot::cpu {

inline constexpr int kPanels = 2;  ///< in a tile

/// Two Odd4 scales share their byte.
constexpr int stored_bytes(ScaleKind kind) {
  if (kind == ScaleKind::None) return 0;
  return kind == ScaleKind::F32 ? 4 : kind == ScaleKind::F16 ? 2 : 1;
}

/// A Sub4 offset takes no room: it is the high half of its scale's byte.
constexpr int stored_bytes(OffsetKind kind) {
  if (kind == OffsetKind::None || kind == OffsetKind::Sub4) return 0;
  return kind == OffsetKind::ZeroF32 ? 4 : kind == OffsetKind::F16 ? 2 : 1;
}

/// Where a block's fields start, in bytes for each row of the panel.
struct BlockFields {
  constexpr explicit BlockFields(const Scheme& scheme)
      : groups(scheme.has_supers() ? kSuperGroup / scheme.granule : 1),
        super_offset(scheme.has_supers() ? 2 : 0),
        scales(scheme.offset == OffsetKind::None ? super_offset : 2 * super_offset),
        offsets(scales + (scheme.scale == ScaleKind::Odd4 ? groups / 2
                                                          : groups * stored_bytes(scheme.scale))),
        codes(offsets + groups * stored_bytes(scheme.offset)) {}

  int groups;  ///< in a block
  int super_scale = 0;
  int super_offset;
  int scales;
  int offsets;
  int codes;
};

/// Four consecutive codes make a quad, which a dot instruction takes as the four bytes of a lane.
/// Eight quads make a chunk, which fills as many 32-bit words as a code has bits.
inline constexpr int kQuad = 4;
inline constexpr int kChunkQuads = 8;
inline constexpr int kChunk = kQuad * kChunkQuads;

/// Some of the bits of each code in a chunk. Codes of 3, 5 and 6 bits are cut into two planes, so
/// that no code straddles a byte.
struct Plane {
  int first_bit;
  int width;

  static constexpr Plane low(unsigned bits) { return {0, static_cast<int>(std::bit_floor(bits))}; }
  static constexpr Plane high(int bits) { return {low(bits).width, bits - low(bits).width}; }

  /// The plane's bits in a quad of whole codes.
  constexpr uint32_t mask() const { return (((1U << width) - 1) << first_bit) * 0x01010101U; }
  /// The word of the chunk that holds `quad`, and the bit of each byte at which it starts.
  constexpr int word(int quad) const { return first_bit + quad * width / 8; }
  constexpr int shift(int quad) const { return quad * width % 8; }
};

/// The words of a block of a grid: the indices' low bytes, their high bits, and the signs. The
/// halves of a lane look up a *pair* of points at once, which gives a word of the codes' low plane.
/// Each quad then has two weights of either point, so activations come in the order of grid_column.
struct GridFields {
  constexpr explicit GridFields(const Grid& grid)
      : width(grid.width),
        pairs(kSuperGroup / width / 2),
        high_bits(grid.index_bits - 8),
        highs(pairs / 2),
        signs(highs + pairs * high_bits / 16),
        words(signs + (grid.signs ? kSuperGroup / kChunk : 0)) {}

  constexpr int point(int pair, int half) const {
    return width == 8 ? 2 * pair + half : pair / 2 * 4 + pair % 2 + 2 * half;
  }
  /// Of a byte of a chunk's quad, in its word of signs. Each goes to its code with one shift.
  constexpr int sign_bit(int quad) const { return width == 8 ? quad : quad % 2 * 4 + quad / 2; }

  int width;
  int pairs;
  int high_bits;
  int highs;
  int signs;
  int words;
};

/// The column at a place of a block: 0 1 8 9, 2 3 10 11, …
constexpr int grid_column(int place) {
  return place / 16 * 16 + place % 16 / 4 * 2 + place % 2 + place / 2 % 2 * 8;
}

/// `PerScheme<id>::kValue` for each scheme, indexed by id.
template <template <SchemeId> class PerScheme>
inline constexpr auto kSchemeTable = []<size_t... kIds>(std::index_sequence<kIds...>) {
  return std::array{PerScheme<static_cast<SchemeId>(kIds)>::kValue...};
}
(std::make_index_sequence<kSchemes.size()>());

class TiledWeights final : public Weights {
 public:
  TiledWeights(const RowSource& source, int lanes, int threads);
  /// Writes nothing. If `memory` is null, it allocates its own.
  TiledWeights(const WeightsShape& shape, int lanes, std::byte* memory);

  size_t nbytes() const override { return bytes_; }
  void* memory() const override { return data_; }

  std::optional<HostPanels> panels() const override {
    static_assert(kPanels == 2);
    return {{lanes_, panel_bytes_, panel_stride_, row_scales_ ? row_scales_.row(0) - data_ : 0}};
  }

  Layout layout() const { return layout_; }
  int64_t cols() const { return cols_; }
  /// The tile's first panel.
  const std::byte* tile(int64_t index) const { return data_ + index * panel_bytes_; }
  /// Bytes from one panel of a tile to the next.
  int64_t panel_stride() const { return panel_stride_; }
  /// F32 [1, rows], or absent if all are 1.
  const Tensor& row_scales() const { return row_scales_; }

  void unpack(int64_t row, UnpackedRow& out) const;
  /// The exact weights of a row. Not for several threads at once.
  void decode(int64_t row, std::span<float> out) const;

 private:
  std::byte* panel_of(int64_t row) const;

  Layout layout_;
  int64_t cols_;
  int lanes_;
  int64_t panel_bytes_;
  int64_t panel_stride_;
  size_t bytes_;
  std::shared_ptr<std::byte> owned_;
  std::byte* data_;
  Tensor row_scales_;            ///< in `data_`, after the tiles
  mutable UnpackedRow decoded_;  ///< kept so that `decode` need not allocate
};

inline const TiledWeights& tiles_of(const MatrixSegment& segment) {
  return static_cast<const TiledWeights&>(*segment.weights);
}

}  // namespace packdot::cpu
