#include "backends/cuda/tile_rows.h"

#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"

namespace packdot::cuda {
namespace {

/// Calls `visit(column, word, bit)` for each of a row's fields in a plane of a slab.
template <Plane kPlane>
[[gnu::flatten]] void for_each_field(int position, auto visit) {
  // A loop of its own for each half makes every shift a constant.
  const auto walk = [&]<int Half>() {
    for (int t = 0; t < 4; ++t) {
      const int lane = position / 2 * 4 + t;
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        const int pair = i / 2 * 2 + Half;
        visit(i / 2 * 8 + 2 * t + i % 2, kPlane.slab_word(lane, kPlane.word(pair, i % 2)),
              kPlane.bit(pair, i % 2));
      }
    }
  };
  position % 2 == 0 ? walk.template operator()<0>() : walk.template operator()<1>();
}

/// The codes of a row, which have a low plane and perhaps a high one.
template <int Low, int High, class Code = uint8_t>
struct Slabs {
  static void pack(const UnpackedRow& row, int cols, int position, std::byte* tile) {
    auto* slab = reinterpret_cast<uint32_t*>(tile);
    for (int first = 0; first < cols; first += kSlab, slab += kWords) {
      Code codes[kSlab] = {};
      std::memcpy(codes, &row.codes[first * sizeof(Code)], bytes_from(first, cols));
      for_each_plane(position, [&](Plane plane, int column, int word, int bit) {
        slab[word] |= (codes[column] >> plane.first_bit & mask_of(plane)) << bit;
      });
    }
  }

  static void unpack(const std::byte* tile, int cols, int position, UnpackedRow& row) {
    const auto* slab = reinterpret_cast<const uint32_t*>(tile);
    for (int first = 0; first < cols; first += kSlab, slab += kWords) {
      Code codes[kSlab] = {};
      for_each_plane(position, [&](Plane plane, int column, int word, int bit) {
        codes[column] |= (slab[word] >> bit & mask_of(plane)) << plane.first_bit;
      });
      std::memcpy(&row.codes[first * sizeof(Code)], codes, bytes_from(first, cols));
    }
  }

 private:
  static constexpr ptrdiff_t kWords = ptrdiff_t{Low + High} * kWarp;

  static size_t bytes_from(int first, int cols) {
    return std::min(kSlab, cols - first) * sizeof(Code);
  }

  static constexpr uint32_t mask_of(Plane plane) {
    return static_cast<uint32_t>((uint64_t{1} << plane.width) - 1);
  }

  static void for_each_plane(int position, auto visit) {
    for_each_field<Plane{Low, 0}>(position, [&](auto... at) { visit({Low, 0}, at...); });
    if constexpr (High > 0) {
      for_each_field<Plane{High, Low}>(position, [&](auto... at) { visit({High, Low}, at...); });
    }
  }
};

/// The indices and signs of a row of a grid.
template <SchemeId kId>
struct GridSlabs {
  static void pack(const UnpackedRow& row, int cols, int position, std::byte* tile) {
    for_each_lane(row, cols, position, tile, [](Bits& bits, int at, int /*width*/, uint32_t value) {
      store_unaligned<uint32_t>(&bits[at / 8],
                                load_unaligned<uint32_t>(&bits[at / 8]) | value << at % 8);
    });
  }

  static void unpack(const std::byte* tile, int cols, int position, UnpackedRow& row) {
    for_each_lane(row, cols, position, tile, [](const Bits& bits, int at, int width, auto& value) {
      value = load_unaligned<uint32_t>(&bits[at / 8]) >> at % 8 & ((1U << width) - 1);
    });
  }

 private:
  static constexpr GridSlab kSlabOf = {scheme_of(kId).grid};
  static constexpr Geometry kGeometry = geometry_of(scheme_of(kId));
  using Bits = std::array<std::byte, 20>;

  /// Calls `move(bytes in the slab, place among the lane's bits, size)` for each piece of a lane.
  static void for_each_piece(auto* slab, ptrdiff_t lane, auto move) {
    for (const Plane plane : {kGeometry.low, kGeometry.high})
      move(slab + 4 * (plane.first_bit * kWarp + lane * plane.width), 4 * plane.first_bit,
           4 * plane.width);
    move(slab + kGeometry.tails_at() + lane * kGeometry.tail_bytes, 4 * kSlabOf.words(),
         kGeometry.tail_bytes);
  }

  template <class Byte>
  [[gnu::flatten]] static void for_each_lane(auto& row, int cols, int position, Byte* slab,
                                             auto tie) {
    const int upper = position % 2;
    for (int first = 0; first < cols; first += kSlab, slab += kGeometry.slab_bytes()) {
      for (int t = 0; t < 4; ++t) {
        const int lane = position / 2 * 4 + t;
        Bits bits{};
        for_each_piece(slab, lane,
                       [&](Byte* piece, int at, int size) { std::memcpy(&bits[at], piece, size); });
        for (int i = 0; i < kSlabOf.points(); ++i) {
          if (kSlabOf.upper(i) != upper) continue;
          const int col = first + kSlabOf.point(t, i) * kSlabOf.grid.width;
          tie(bits, kSlabOf.index_bit(i), kSlabOf.grid.index_bits,
              row.indices[col / kSlabOf.grid.width]);
          for (int j = 0; kSlabOf.grid.signs && j < kSlabOf.grid.width; ++j)
            tie(bits, kSlabOf.sign_bit(i, j), 1, row.codes[col + j]);
        }
        if constexpr (!std::is_const_v<Byte>) {
          for_each_piece(slab, lane, [&](Byte* piece, int at, int size) {
            std::memcpy(piece, &bits[at], size);
          });
        }
      }
    }
  }
};

void with_slabs(SchemeId id, auto use) {
  switch (id) {
    case SchemeId::Grid1S:
    case SchemeId::Grid1M: return use(GridSlabs<SchemeId::Grid1S>());
    case SchemeId::Grid2Xxs: return use(GridSlabs<SchemeId::Grid2Xxs>());
    case SchemeId::Grid2Xs: return use(GridSlabs<SchemeId::Grid2Xs>());
    case SchemeId::Grid2S: return use(GridSlabs<SchemeId::Grid2S>());
    case SchemeId::Grid3Xxs: return use(GridSlabs<SchemeId::Grid3Xxs>());
    case SchemeId::Grid3S: return use(GridSlabs<SchemeId::Grid3S>());
    default: break;
  }
  switch (const int bits = scheme_of(id).bits) {
    case 1: return use(Slabs<1, 0>());
    case 2: return use(Slabs<2, 0>());
    case 3: return use(Slabs<2, 1>());
    case 4: return use(Slabs<4, 0>());
    case 5: return use(Slabs<4, 1>());
    case 6: return use(Slabs<4, 2>());
    case 8: return use(Slabs<8, 0>());
    case 16: return use(Slabs<16, 0, uint16_t>());
    case 32: return use(Slabs<32, 0, uint32_t>());
    default: fail("cuda: no layout for codes of {} bits", bits);
  }
}

/// The bit at which an offset starts in its scale's field, or 0 if it does not lie there.
constexpr int shared_offset_bit(const Scheme& scheme) {
  return scheme.offset == OffsetKind::Sub4 ? 4 : scheme.offset == OffsetKind::Sub8 ? 8 : 0;
}

uint32_t scale_field(const Scheme& scheme, const UnpackedRow& row, int group) {
  uint32_t field = row.scales[group];
  if (scheme.scale == ScaleKind::Sub8) field = (field ^ 0x80) & 0xFF;  // biased by 128
  if (scheme.scale == ScaleKind::UE4M3) field = field == 0x7F ? 0 : field & 0x7F;
  if (const int bit = shared_offset_bit(scheme); bit > 0) field |= row.offsets[group] << bit;
  return field;
}

void store_field(std::byte* fields, int position, int bytes, uint32_t value) {
  for (int i = 0; i < bytes; ++i) fields[position * bytes + i] = std::byte(value >> (8 * i));
}

void pack_scales(const Scheme& scheme, const TiledMatrix& matrix, const UnpackedRow& row,
                 int position, std::byte* tile) {
  const Geometry geometry = geometry_of(scheme);
  const int offsets_at = geometry.scale_bytes * kTileRows;
  for (int at = matrix.groups_at, i = 0; at < matrix.supers_at; at += geometry.group_bytes(), ++i) {
    if (geometry.nibbles) tile[at + position / 2] |= std::byte(row.scales[i] << (position % 2 * 4));
    store_field(tile + at, position, geometry.scale_bytes, scale_field(scheme, row, i));
    if (geometry.offset_bytes == 0) continue;
    store_field(tile + at + offsets_at, position, geometry.offset_bytes, row.offsets[i]);
  }
  for (int at = matrix.supers_at, i = 0; at < matrix.tile_bytes;
       at += geometry.super_group_bytes(), ++i) {
    const uint32_t offset = geometry.super_bytes == 4 ? row.super_offsets[i] : 0;
    store_field(tile + at, position, geometry.super_bytes, row.super_scales[i] | offset << 16);
  }
}

uint32_t load_field(const std::byte* fields, int position, int bytes) {
  uint32_t value = 0;
  std::memcpy(&value, fields + ptrdiff_t{position} * bytes, bytes);
  return value;
}

void unpack_scales(const Scheme& scheme, const TiledMatrix& matrix, const std::byte* tile,
                   int position, UnpackedRow& row) {
  const Geometry geometry = geometry_of(scheme);
  const int offsets_at = geometry.scale_bytes * kTileRows;
  const int shared_from = shared_offset_bit(scheme);
  for (int at = matrix.groups_at, i = 0; at < matrix.supers_at; at += geometry.group_bytes(), ++i) {
    uint32_t field = load_field(tile + at, position, geometry.scale_bytes);
    if (geometry.nibbles) field = load_field(tile + at, position / 2, 1) >> (position % 2 * 4) & 15;
    row.offsets[i] = load_field(tile + at + offsets_at, position, geometry.offset_bytes);
    if (shared_from > 0) {
      row.offsets[i] = field >> shared_from;
      field &= (1U << shared_from) - 1;
    }
    row.scales[i] = scheme.scale == ScaleKind::Sub8 ? field ^ 0x80 : field;
  }
  for (int at = matrix.supers_at, i = 0; at < matrix.tile_bytes;
       at += geometry.super_group_bytes(), ++i) {
    const uint32_t field = load_field(tile + at, position, geometry.super_bytes);
    row.super_scales[i] = field & 0xFFFF;
    row.super_offsets[i] = field >> 16;
  }
}

/// Moves a power of two from f32 weights to their row's scale, so that they fit f16's range.
void normalize(UnpackedRow& row, int cols) {
  auto* values = reinterpret_cast<std::byte*>(row.codes.data());
  float largest = 0.0F;
  for (int k = 0; k < cols; ++k) {
    largest = std::max(largest, std::abs(load_float(values, DType::F32, k)));
  }
  // TransposedLinear scales tokens by these, and the 1 of an empty row could dwarf all the others.
  if (largest == 0) row.row_scale *= 0;
  if (!std::isnormal(largest)) return;
  const float scale = std::ldexp(1.0F, std::max(std::ilogb(largest) - 14, -126));
  for (int k = 0; k < cols; ++k) {
    store_float(values, DType::F32, k, load_float(values, DType::F32, k) / scale);
  }
  row.row_scale *= scale;
}

/// The integer tensor cores take two's complement.
void flip_signs(UnpackedRow& row) {
  for (uint8_t& code : row.codes) code ^= 0x80;
}

}  // namespace

void pack_row(SchemeId id, const TiledMatrix& matrix, UnpackedRow& row, int position,
              std::byte* tile) {
  const Scheme& scheme = scheme_of(id);
  if (id == SchemeId::F32) normalize(row, matrix.cols);
  if (id == SchemeId::W8A8) flip_signs(row);
  with_slabs(id, [&](auto slabs) { slabs.pack(row, matrix.cols, position, tile); });
  pack_scales(scheme, matrix, row, position, tile);
}

void unpack_row(SchemeId id, const TiledMatrix& matrix, const std::byte* tile, int position,
                UnpackedRow& row) {
  const Scheme& scheme = scheme_of(id);
  with_slabs(id, [&](auto slabs) { slabs.unpack(tile, matrix.cols, position, row); });
  unpack_scales(scheme, matrix, tile, position, row);
  if (id == SchemeId::W8A8) flip_signs(row);
}

}  // namespace packdot::cuda
