// Moves rows into the panels of layout.h, and back. One walk over the fields serves both
// directions.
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

template <int kBytes>
using Unsigned =
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

/// One row's place in a panel. Fields are counted in bytes for each row.
struct Lane {
  std::byte* panel;
  int64_t lanes;
  int64_t row;

  std::byte* at(int64_t field, int bytes) const { return panel + field * lanes + row * bytes; }
};

struct IntoPanel : Lane {
  template <int kBytes>
  void value(int64_t field, uint32_t value) const {
    store_unaligned(at(field, kBytes), static_cast<Unsigned<kBytes>>(value));
  }

  void nibbles(int64_t field, uint32_t low, uint32_t high) const {
    value<1>(field, low | high << 4);
  }

  template <int kBytes>
  void element(int64_t field, const uint8_t* bytes) const {
    std::memcpy(at(field, kBytes), bytes, kBytes);
  }

  template <Plane kPlane>
  void word(int64_t field, const uint8_t* codes) const {
    uint32_t word = 0;
    for (int quad = 0; quad < 8 / kPlane.width; ++quad) {
      const uint32_t bits = load_unaligned<uint32_t>(codes + quad * kQuad) & kPlane.mask();
      word |= bits >> kPlane.first_bit << kPlane.shift(quad);
    }
    value<4>(field, word);
  }

  /// `walk` ties values to bits of the words.
  template <int kCount>
  void words(int64_t field, auto walk) const {
    std::array<uint32_t, kCount> all{};
    walk([&](uint32_t value, int first_bit, int width, int word, int bit) {
      all[word] |= (value >> first_bit & ((1U << width) - 1)) << bit;
    });
    for (int64_t i = 0; i < kCount; ++i) value<4>(field + 4 * i, all[i]);
  }
};

struct OutOfPanel : Lane {
  template <int kBytes, class T>
  void value(int64_t field, T& value) const {
    value = load_unaligned<Unsigned<kBytes>>(at(field, kBytes));
  }

  void nibbles(int64_t field, uint32_t& low, uint32_t& high) const {
    value<1>(field, low);
    high = low >> 4;
    low &= 15;
  }

  template <int kBytes>
  void element(int64_t field, uint8_t* bytes) const {
    std::memcpy(bytes, at(field, kBytes), kBytes);
  }

  /// The low plane comes first.
  template <Plane kPlane>
  void word(int64_t field, uint8_t* codes) const {
    const auto word = load_unaligned<uint32_t>(at(field, 4));
    for (int quad = 0; quad < 8 / kPlane.width; ++quad, codes += kQuad) {
      const uint32_t lower = kPlane.first_bit == 0 ? 0 : load_unaligned<uint32_t>(codes);
      const uint32_t bits = (word >> kPlane.shift(quad) << kPlane.first_bit) & kPlane.mask();
      store_unaligned(codes, lower | bits);
    }
  }

  template <int kCount>
  void words(int64_t field, auto walk) const {
    walk([&](auto& value, int first_bit, int width, int64_t word, int bit) {
      const uint32_t bits = load_unaligned<uint32_t>(at(field + 4 * word, 4)) >> bit;
      value = (first_bit == 0 ? 0 : value) | (bits & ((1U << width) - 1)) << first_bit;
    });
  }
};

constexpr int block_cols(const Scheme& scheme, int group) {
  return scheme.has_supers() ? kSuperGroup : scheme.variable_group ? group : scheme.granule;
}

/// The bytes of one row in a block.
constexpr int64_t block_bytes(const Scheme& scheme, int group) {
  if (scheme.has_grid()) return BlockFields(scheme).codes + 4 * GridFields(scheme.grid).words;
  return BlockFields(scheme).codes + int64_t{block_cols(scheme, group)} * scheme.bits / 8;
}

template <SchemeId kId, class Direction>
class Transfer {
  static constexpr Scheme kScheme = scheme_of(kId);
  static constexpr BlockFields kFields{kScheme};
  /// Groups of 16 codes have a block to themselves, and so only half a chunk.
  static constexpr int kPiece = std::min(kChunk, block_cols(kScheme, kScheme.granule));

 public:
  static void row(const Direction lane, int group, int64_t cols, UnpackedRow& row) {
    uint8_t* codes = row.codes.data();
    if constexpr (kScheme.dense()) {
      constexpr int kBytes = kScheme.bits / 8;
      for (int64_t byte = 0; byte < cols * kBytes; byte += kBytes) {
        lane.template element<kBytes>(byte, codes + byte);
      }
    } else if constexpr (kScheme.has_grid()) {
      for (int64_t block = 0; block * kSuperGroup < cols; ++block) {
        const int64_t start = block * block_bytes(kScheme, group);
        header(lane, start, block, row);
        points(lane, start + kFields.codes, &row.indices[block * kSuperGroup / kScheme.grid.width],
               codes + block * kSuperGroup);
      }
    } else {
      const int count = block_cols(kScheme, group);
      for (int64_t block = 0; block * count < cols; ++block) {
        const int64_t start = block * block_bytes(kScheme, group);
        header(lane, start, block, row);
        for (int64_t piece = 0; piece < count / kPiece; ++piece, codes += kPiece) {
          const int64_t words = start + kFields.codes + piece * (kPiece * kScheme.bits / 8);
          plane<Plane::low(kScheme.bits)>(lane, words, codes);
          plane<Plane::high(kScheme.bits)>(lane, words, codes);
        }
      }
    }
  }

 private:
  static void header(const Direction lane, int64_t start, int64_t block, UnpackedRow& row) {
    constexpr int kScaleBytes = stored_bytes(kScheme.scale);
    constexpr int kOffsetBytes = stored_bytes(kScheme.offset);
    if constexpr (kScheme.has_supers()) {
      lane.template value<2>(start + kFields.super_scale, row.super_scales[block]);
      if constexpr (kScheme.offset != OffsetKind::None) {
        lane.template value<2>(start + kFields.super_offset, row.super_offsets[block]);
      }
    }
    uint32_t* const scales = row.scales.data() + block * kFields.groups;
    uint32_t* const offsets = row.offsets.data() + block * kFields.groups;
    for (int i = 0; i < kFields.groups; ++i) {
      if constexpr (kScheme.scale == ScaleKind::Odd4) {
        if (i % 2 == 0) lane.nibbles(start + kFields.scales + i / 2, scales[i], scales[i + 1]);
      } else if constexpr (kScheme.offset == OffsetKind::Sub4) {
        lane.nibbles(start + kFields.scales + i, scales[i], offsets[i]);
      } else if constexpr (kScaleBytes > 0) {
        lane.template value<kScaleBytes>(start + kFields.scales + i * kScaleBytes, scales[i]);
      }
      if constexpr (kOffsetBytes > 0) {
        lane.template value<kOffsetBytes>(start + kFields.offsets + i * kOffsetBytes, offsets[i]);
      }
    }
  }

  static void points(const Direction lane, int64_t field, uint16_t* indices, uint8_t* signs) {
    static constexpr GridFields kGrid(kScheme.grid);
    lane.template words<kGrid.words>(field, [&](auto tie) {
      for (int i = 0; i < 2 * kGrid.pairs; ++i) {
        const int pair = i / 2, half = i % 2 * 16, high = pair * kGrid.high_bits;
        uint16_t& index = indices[kGrid.point(pair, i % 2)];
        tie(index, 0, 8, pair / 2, half + pair % 2 * 8);
        if (kGrid.high_bits > 0)
          tie(index, 8, kGrid.high_bits, kGrid.highs + high / 16, half + high % 16);
      }
      for (int chunk = 0; chunk < kGrid.words - kGrid.signs; ++chunk, signs += kChunk) {
#pragma GCC unroll 32
        for (int i = 0; i < kChunk; ++i)
          tie(signs[grid_column(i)], 0, 1, kGrid.signs + chunk,
              i % kQuad * 8 + kGrid.sign_bit(i / kQuad));
      }
    });
  }

  template <Plane kPlane>
  static void plane(const Direction lane, int64_t words, uint8_t* codes) {
    if constexpr (kPlane.width > 0) {
      for (int quad = 0; quad < kPiece / kQuad; quad += 8 / kPlane.width) {
        lane.template word<kPlane>(words + 4 * kPlane.word(quad), codes + quad * kQuad);
      }
    }
  }
};

template <SchemeId kId>
struct Packer {
  static constexpr auto kValue = &Transfer<kId, IntoPanel>::row;
};

template <SchemeId kId>
struct Unpacker {
  static constexpr auto kValue = &Transfer<kId, OutOfPanel>::row;
};

int64_t row_bytes(Layout layout, int64_t cols) {
  const Scheme& scheme = scheme_of(layout.scheme);
  if (scheme.dense()) return cols * scheme.bits / 8;
  return ceil_div(cols, block_cols(scheme, layout.group)) * block_bytes(scheme, layout.group);
}

}  // namespace

TiledWeights::TiledWeights(const WeightsShape& shape, int lanes, std::byte* memory)
    : layout_(shape.layout),
      cols_(shape.cols),
      lanes_(lanes),
      panel_bytes_(row_bytes(layout_, cols_) * lanes),
      panel_stride_(ceil_div(shape.rows, kPanels * lanes) * panel_bytes_),
      data_(memory),
      decoded_(layout_, cols_) {
  const int64_t scaled_rows = shape.has_row_scales ? shape.rows : 0;
  const int64_t scales_start = round_up(kPanels * panel_stride_, sizeof(float));
  bytes_ = scales_start + scaled_rows * sizeof(float);
  if (data_ == nullptr) {
    owned_ = allocate_host(bytes_);
    data_ = owned_.get();
  }
  if (scaled_rows > 0) row_scales_ = {data_ + scales_start, DType::F32, 1, scaled_rows};
}

TiledWeights::TiledWeights(const RowSource& source, int lanes, int threads)
    : TiledWeights(shape_of(source), lanes, nullptr) {
  const int64_t padded_rows = round_up(source.rows(), kPanels * lanes);
  for (int64_t row = source.rows() / lanes * lanes; row < padded_rows; row += lanes) {
    std::memset(panel_of(row), 0, panel_bytes_);
  }

  constexpr int64_t kRowsAtOnce = 128;  // whole tiles, so that threads share no cache line
  const auto pack = kSchemeTable<Packer>[static_cast<size_t>(layout_.scheme)];
  parallel_for(source.rows(), kRowsAtOnce, threads, [&](int64_t first, int64_t end) {
    UnpackedRow unpacked(layout_, cols_);
    for (int64_t row = first; row < end; ++row) {
      source.unpack(row, unpacked);
      pack({{panel_of(row), lanes, row % lanes}}, layout_.group, cols_, unpacked);
      if (row_scales_) row_scales_.row<float>(0)[row] = unpacked.row_scale;
    }
  });
}

std::byte* TiledWeights::panel_of(int64_t row) const {
  const int64_t panel = row / lanes_;
  return data_ + panel % kPanels * panel_stride_ + panel / kPanels * panel_bytes_;
}

void TiledWeights::unpack(int64_t row, UnpackedRow& out) const {
  const auto read = kSchemeTable<Unpacker>[static_cast<size_t>(layout_.scheme)];
  read({{panel_of(row), lanes_, row % lanes_}}, layout_.group, cols_, out);
  out.row_scale = row_scales_ ? row_scales_.row<float>(0)[row] : 1.0F;
}

void TiledWeights::decode(int64_t row, std::span<float> out) const {
  unpack(row, decoded_);
  decode_row(layout_, decoded_, out);
}

}  // namespace packdot::cpu
