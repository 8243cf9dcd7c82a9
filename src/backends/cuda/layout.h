// Where a matrix's bits lie in device memory. The repacker and the kernels both include this.
//
// Weights are the 16-row operand of the tensor cores' m16n8k16 product, stored in the order in
// which a warp's lanes hold that operand, so that they go from memory to the MMA with no shuffle.
// wgmma takes the same fragments from registers.
//
// A *tile* is 16 rows: rows 8j to 8j + 7 of the matrix's first half, then the same rows of its
// second half. A lane thus holds a gate row and its up row, and any matrix can end in SwiGLU.
// A tile is three runs of bytes, each in the order of K:
//   codes    for each *slab* of 64 columns, `bits` words a lane, or its GridSlab
//   groups   for each group, the 16 rows' scale fields, then their offset fields
//   supers   for each super-group, the 16 rows' f16 scales, each with its f16 offset if it has one
// The fields of rows g and g + 8 are neighbours, since one lane reads both.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "formats/scheme.h"

namespace packdot::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kTileRows = 16;
inline constexpr int kSlab = 64;
/// A lane's share of a slab, in registers of two 16-bit values: four for each 16 columns. Pair p of
/// lane 4g + t is row g + 8 · (p % 2), columns 8 · (p / 2) + 2t and the next.
inline constexpr int kSlabPairs = 16;

/// How activations reach the tensor cores.
enum class Operand : uint8_t {
  Bf16,       ///< rounded; has the range of f32, so a producer can write it with no pass between
  ScaledF16,  ///< each row divided by a power of two first; keeps the precision of f16 weights
  Int8,       ///< quantised per row, and held in bf16, where the integers are exact
  /// Int8 in bytes. Each 16 are in the order in which lanes hold weights: 0 8 1 9, 2 10 3 11, …
  Bytes,
  ByteGroups,  ///< the same with a scale for each kByteGroup columns
  E4m3,        ///< each row divided by a scale first, and in the same order
};

inline constexpr int kByteGroup = 128;

/// The tokens of Operand::ByteGroups are padded to this many. Its scales have a row of them for
/// each group.
constexpr int64_t padded_tokens(int64_t tokens) { return (tokens + 127) / 128 * 128; }

constexpr bool is_in_bytes(Operand operand) { return operand >= Operand::Bytes; }

constexpr Operand operand_of(SchemeId id) {
  if (id == SchemeId::W8A8) return Operand::Int8;
  return id == SchemeId::F16 || id == SchemeId::F32 ? Operand::ScaledF16 : Operand::Bf16;
}

/// The tensor cores get the weights divided by this; decode.cuh says why. It leaves as much range
/// for large scales as for small outputs.
constexpr float weight_divisor(const Scheme& scheme) {
  return scheme.scale == ScaleKind::None || scheme.code == CodeKind::Sign ? 1.0F : 0x1p63F;
}

/// Some of each code's bits. A pair's two fields lie at the same place in the halves of a word,
/// so one mask extracts both; codes of 3, 5 and 6 bits take two planes to keep that so.
struct Plane {
  int width;      ///< bits of a code, and also words a lane
  int first_bit;  ///< in the code, and also the words a lane has in the plane before

  constexpr int word(int pair, int element) const {
    return width == 32 ? 2 * pair + element : pair / (16 / width);
  }
  /// A row's four fields of 16 columns lie at the same place in the four bytes, so one mask also
  /// makes an operand of the integer tensor cores.
  constexpr int bit(int pair, int element) const {
    if (width == 32) return 0;
    // A table, because nvcc 13.0 miscompiles the arithmetic for this order in gemm's loop.
    const auto place = static_cast<int>(0xFE76DC54BA329810 >> pair % (16 / width) * 4 & 15);
    return (place & 8) + (place & 7) * width + 16 * element;
  }
  /// Lanes are interleaved in vectors of up to 16 bytes, which read without bank conflicts.
  constexpr int vector_words() const { return std::min(width, 4); }
  constexpr int slab_word(int lane, int word) const {
    const int vector = vector_words();
    return (first_bit + word / vector * vector) * kWarp + lane * vector + word % vector;
  }
};

/// A lane's share of a slab of a grid: a word of signs if there are any, then its indices end to
/// end. The four lanes of a row have different points (kernels/grid.cuh).
struct GridSlab {
  Grid grid;

  constexpr int points() const { return 2 * kSlabPairs / grid.width; }
  constexpr int index_bit(int i) const { return (grid.signs ? 32 : 0) + i * grid.index_bits; }
  /// Its first two words are one plane, a third is another, and the *tail* follows them.
  constexpr int words() const { return index_bit(points()) / 32; }
  constexpr int tail_bytes() const { return (index_bit(points()) % 32 + 7) / 8; }

  /// Index `i` of lane 4g + t is of row g + 8 · upper(i), and of this point in the slab.
  constexpr int upper(int i) const { return i * grid.width / 8 % 2; }
  constexpr int point(int t, int i) const {
    return grid.width == 8 ? i / 2 * 4 + t : i / 4 * 8 + t % 2 * 4 + i % 2 * 2 + t / 2;
  }
  /// Of weight `j` of that point.
  constexpr int sign_bit(int i, int j) const {
    return grid.width == 8 ? 4 * j + i : j % 2 * 16 + 2 * i + j / 2;
  }
  /// Of the kernels' table, which has 4 bits for each code.
  constexpr int table_bytes() const { return grid.width / 2 << grid.index_bits; }
};

/// The sizes that a scheme implies.
struct Geometry {
  Plane low;
  Plane high;            ///< of width 0 if one plane is enough
  int scale_bytes;       ///< a row's scale field. Sub4 and Sub8 offsets lie in its upper half
  int offset_bytes;      ///< a row's offset field
  int super_bytes;       ///< a row's part of a super-group
  int tail_bytes = 0;    ///< a lane's bytes after the planes
  bool nibbles = false;  ///< in place of a scale field, a row has half a byte

  constexpr int tails_at() const { return (low.width + high.width) * kWarp * 4; }
  constexpr int slab_bytes() const { return tails_at() + tail_bytes * kWarp; }
  constexpr int group_bytes() const {
    return nibbles ? kTileRows / 2 : (scale_bytes + offset_bytes) * kTileRows;
  }
  constexpr int super_group_bytes() const { return super_bytes * kTileRows; }
};

constexpr Geometry geometry_of(const Scheme& scheme) {
  if (scheme.has_grid()) {
    const GridSlab slab = {scheme.grid};
    const int low = std::min(slab.words(), 2);
    return {{low, 0}, {slab.words() - low, low}, 0, 0, 2, slab.tail_bytes(), true};
  }
  const int low = scheme.bits == 3 ? 2 : scheme.bits == 5 || scheme.bits == 6 ? 4 : scheme.bits;
  Geometry geometry{{low, 0}, {scheme.bits - low, low}, 1, 0, scheme.has_supers() ? 2 : 0};
  switch (scheme.scale) {
    case ScaleKind::None: geometry.scale_bytes = 0; break;
    case ScaleKind::F16: geometry.scale_bytes = 2; break;
    case ScaleKind::F32: geometry.scale_bytes = 4; break;
    default: break;
  }
  switch (scheme.offset) {
    case OffsetKind::None: break;
    case OffsetKind::Sub8: geometry.scale_bytes = 2; [[fallthrough]];
    case OffsetKind::Sub4: geometry.super_bytes = 4; break;
    case OffsetKind::ZeroU8: geometry.offset_bytes = 1; break;
    case OffsetKind::F16: geometry.offset_bytes = 2; break;
    case OffsetKind::ZeroF32: geometry.offset_bytes = 4; break;
  }
  return geometry;
}

/// The room that `cols` columns of a tile take in shared memory.
struct StagedTile {
  int cols;
  int code_bytes;
  int group_bytes;  ///< with the scheme's smallest groups
  int super_bytes;

  constexpr StagedTile(const Scheme& scheme, int columns)
      : cols(columns),
        code_bytes(cols / kSlab * geometry_of(scheme).slab_bytes()),
        group_bytes(std::max(cols / scheme.granule, 1) * geometry_of(scheme).group_bytes()),
        super_bytes(std::max(cols / kSuperGroup, 1) * geometry_of(scheme).super_group_bytes()) {}

  constexpr int supers_at() const { return code_bytes + group_bytes; }
  constexpr int bytes() const { return supers_at() + super_bytes; }
};

/// A repacked matrix, as kernels take it. Of stacked experts it is the first, and the others
/// follow.
struct TiledMatrix {
  const std::byte* tiles;
  const float* row_scales;  ///< null if all are 1
  int rows;
  int cols;
  int group_shift;  ///< log2 of the group
  int groups_at;    ///< bytes from the start of a tile
  int supers_at;
  int tile_bytes;
  float weight_divisor;
  int number = 0;  ///< of the expert

  constexpr int half_rows() const { return rows - rows / 2; }
  constexpr int tile_count() const { return (half_rows() + 7) / 8; }
  constexpr const std::byte* tile(int index) const { return tiles + int64_t{index} * tile_bytes; }
  constexpr int64_t bytes() const { return int64_t{tile_count()} * tile_bytes; }

  constexpr TiledMatrix expert(int index) const {
    TiledMatrix own = *this;
    own.number = index;
    own.tiles += index * bytes();
    if (row_scales != nullptr) own.row_scales += int64_t{index} * rows;
    return own;
  }
};

}  // namespace packdot::cuda
