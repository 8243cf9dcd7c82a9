// Moves rows into the tiles of layout.h, and back.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "backends/cpu/layout.h"
#include "core/floats.h"
#include "core/math.h"
#include "core/memory.h"
#include "core/parallel.h"

namespace packdot::cpu {
namespace {

/// One row's values in the fields of a block.
struct Lane {
  std::byte* block;
  int tile_rows;
  int row;

  template <class T>
  std::byte* at(int64_t field) const {
    return block + field * tile_rows + row * sizeof(T);
  }
};

struct IntoTile {
  template <class Stored, class T>
  static void field(const Lane& lane, int64_t start, const T& value) {
    store_unaligned(lane.at<Stored>(start), static_cast<Stored>(value));
  }

  static void nibbles(const Lane& lane, int start, uint32_t low, uint32_t high) {
    field<uint8_t>(lane, start, low | high << 4);
  }

  template <class T>
  static void element(const Lane& lane, int64_t start, const uint8_t* value) {
    std::memcpy(lane.at<T>(start), value, sizeof(T));
  }

  template <Plane kPlane>
  static void word(const Lane& lane, int start, const uint8_t* codes) {
    uint32_t word = 0;
    for (int quad = 0; quad < 8 / kPlane.width; ++quad) {
      const uint32_t bits = load_unaligned<uint32_t>(codes + quad * kQuad) & kPlane.mask();
      word |= bits >> kPlane.first_bit << kPlane.shift(quad);
    }
    field<uint32_t>(lane, start, word);
  }
};

struct OutOfTile {
  template <class Stored, class T>
  static void field(const Lane& lane, int64_t start, T& value) {
    value = load_unaligned<Stored>(lane.at<Stored>(start));
  }

  static void nibbles(const Lane& lane, int start, uint32_t& low, uint32_t& high) {
    field<uint8_t>(lane, start, low);
    high = low >> 4;
    low &= 15;
  }

  template <class T>
  static void element(const Lane& lane, int64_t start, uint8_t* value) {
    std::memcpy(value, lane.at<T>(start), sizeof(T));
  }

  template <Plane kPlane>
  static void word(const Lane& lane, int start, uint8_t* codes) {
    const auto word = load_unaligned<uint32_t>(lane.at<uint32_t>(start));
    for (int quad = 0; quad < 8 / kPlane.width; ++quad, codes += kQuad) {
      const uint32_t lower = kPlane.first_bit == 0 ? 0 : load_unaligned<uint32_t>(codes);
      const uint32_t bits = (word >> kPlane.shift(quad) << kPlane.first_bit) & kPlane.mask();
      store_unaligned(codes, lower | bits);
    }
  }
};

/// The field of `bytes` bytes, which may be none.
template <class Direction>
void transfer_field(const Lane& lane, int start, int bytes, uint32_t& value) {
  if (bytes == 1) Direction::template field<uint8_t>(lane, start, value);
  if (bytes == 2) Direction::template field<uint16_t>(lane, start, value);
  if (bytes == 4) Direction::template field<uint32_t>(lane, start, value);
}

template <class Direction>
void transfer_scales(const Scheme& scheme, const BlockFields& fields, const Lane& lane,
                     int64_t block, UnpackedRow& row) {
  if (scheme.has_supers()) {
    Direction::template field<uint16_t>(lane, fields.super_scale, row.super_scales[block]);
    if (scheme.offset != OffsetKind::None) {
      Direction::template field<uint16_t>(lane, fields.super_offset, row.super_offsets[block]);
    }
  }
  const int scale_bytes = stored_bytes(scheme.scale);
  const int offset_bytes = stored_bytes(scheme.offset);
  if (scale_bytes == 0) return;
  for (int i = 0; i < fields.groups; ++i) {
    const int64_t group = block * fields.groups + i;
    const int scale = fields.scales + i * scale_bytes;
    if (scheme.offset == OffsetKind::Sub4) {
      Direction::nibbles(lane, scale, row.scales[group], row.offsets[group]);
      continue;
    }
    transfer_field<Direction>(lane, scale, scale_bytes, row.scales[group]);
    if (offset_bytes == 0) continue;
    transfer_field<Direction>(lane, fields.offsets + i * offset_bytes, offset_bytes,
                              row.offsets[group]);
  }
}

template <class Direction, int kBits, Plane kPlane>
void transfer_plane(const Lane& lane, int start, uint8_t* codes, int count) {
  if constexpr (kPlane.width > 0) {
    for (unsigned quad = 0; quad < count / unsigned{kQuad}; quad += 8 / kPlane.width) {
      const int word = quad / kChunkQuads * kBits + kPlane.word(quad % kChunkQuads);
      Direction::template word<kPlane>(lane, start + 4 * word, codes + quad * kQuad);
    }
  }
}

/// The `count` codes of one block.
template <class Direction, int kBits>
void transfer_codes(Lane lane, int start, uint8_t* codes, int count) {
  if constexpr (kBits >= 16) {
    using Element = std::conditional_t<kBits == 16, uint16_t, uint32_t>;
    for (int64_t byte = 0; byte < count * kBits / 8; byte += kBits / 8) {
      Direction::template element<Element>(lane, byte, codes + byte);
    }
  } else {
    transfer_plane<Direction, kBits, Plane::low(kBits)>(lane, start, codes, count);
    transfer_plane<Direction, kBits, Plane::high(kBits)>(lane, start, codes, count);
  }
}

template <class Direction>
auto* code_transfer(int bits) {
  switch (bits) {
    case 1: return &transfer_codes<Direction, 1>;
    case 2: return &transfer_codes<Direction, 2>;
    case 3: return &transfer_codes<Direction, 3>;
    case 4: return &transfer_codes<Direction, 4>;
    case 5: return &transfer_codes<Direction, 5>;
    case 6: return &transfer_codes<Direction, 6>;
    case 8: return &transfer_codes<Direction, 8>;
    case 16: return &transfer_codes<Direction, 16>;
    default: return &transfer_codes<Direction, 32>;
  }
}

}  // namespace

template <class Direction>
void TiledWeights::transfer(int64_t row, UnpackedRow& unpacked) const {
  const Scheme& scheme = scheme_of(layout_.scheme);
  const BlockFields fields(scheme);
  auto* const codes = code_transfer<Direction>(scheme.bits);
  const int64_t code_bytes = scheme.dense() ? scheme.bits / 8 : 1;
  Lane lane = {data_.get() + row / tile_rows_ * tile_bytes_, tile_rows_,
               static_cast<int>(row % tile_rows_)};
  for (int64_t block = 0; block * block_cols_ < cols_; ++block, lane.block += block_bytes_) {
    const int64_t first = block * block_cols_;
    const int count = scheme.dense() ? std::min<int64_t>(block_cols_, cols_ - first) : block_cols_;
    transfer_scales<Direction>(scheme, fields, lane, block, unpacked);
    codes(lane, fields.codes, unpacked.codes.data() + first * code_bytes, count);
  }
}

TiledWeights::TiledWeights(const RowSource& source, int tile_rows, int threads)
    : layout_(source.layout()),
      cols_(source.cols()),
      tile_rows_(tile_rows),
      decoded_(layout_, cols_) {
  const Scheme& scheme = scheme_of(layout_.scheme);
  block_cols_ = scheme.has_supers() ? kSuperGroup : layout_.group;
  block_bytes_ = (BlockFields(scheme).codes + int64_t{block_cols_} * scheme.bits / 8) * tile_rows;
  tile_bytes_ = scheme.dense() ? cols_ * scheme.bits / 8 * tile_rows
                               : ceil_div(cols_, block_cols_) * block_bytes_;

  const int64_t tiles = ceil_div(source.rows(), tile_rows);
  const int64_t scaled_rows = source.has_row_scales() ? source.rows() : 0;
  const int64_t scales_start = round_up(tiles * tile_bytes_, sizeof(float));
  bytes_ = scales_start + scaled_rows * sizeof(float);
  data_ = allocate_host(bytes_);
  if (scaled_rows > 0) row_scales_ = {data_.get() + scales_start, DType::F32, 1, scaled_rows};
  if (source.rows() % tile_rows != 0) {
    std::memset(data_.get() + (tiles - 1) * tile_bytes_, 0, tile_bytes_);
  }

  constexpr int64_t kRowsAtOnce = 256;  // whole tiles, so that threads share no cache line
  parallel_for(source.rows(), kRowsAtOnce, threads, [&](int64_t first, int64_t end) {
    UnpackedRow unpacked(layout_, cols_);
    for (int64_t row = first; row < end; ++row) {
      source.unpack(row, unpacked);
      transfer<IntoTile>(row, unpacked);
      if (row_scales_) row_scales_.row<float>(0)[row] = unpacked.row_scale;
    }
  });
}

void TiledWeights::decode(int64_t row, std::span<float> out) const {
  transfer<OutOfTile>(row, decoded_);
  decoded_.row_scale = row_scales_ ? row_scales_.row<float>(0)[row] : 1.0F;
  decode_row(layout_, decoded_, out);
}

}  // namespace packdot::cpu
