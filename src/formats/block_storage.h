// Turns a struct of blocks.h into a Storage.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/floats.h"
#include "formats/blocks.h"
#include "formats/codec.h"

namespace packdot {

/// Whole blocks, one after another.
template <class Block>
struct Consecutive {
  static Block load(const std::byte* data, int64_t index, int64_t /*count*/) {
    return load_unaligned<Block>(data + index * Block::kBytes);
  }
  static void store(const Block& block, std::byte* data, int64_t index, int64_t /*count*/) {
    store_unaligned(data + index * Block::kBytes, block);
  }
};

/// The scales of all `count` blocks, then their codes.
template <class Block>
struct ScalesFirst {
  using Codes = decltype(Block::qs);

  static Block load(const std::byte* data, int64_t index, int64_t count) {
    Block block;
    block.d = load_unaligned<blocks::Half>(data + 2 * index);
    block.qs = load_unaligned<Codes>(data + 2 * count + index * sizeof(Codes));
    return block;
  }
  static void store(const Block& block, std::byte* data, int64_t index, int64_t count) {
    store_unaligned(data + 2 * index, block.d);
    store_unaligned(data + 2 * count + index * sizeof(Codes), block.qs);
  }
};

/// Blocks and their fields are handled as local copies: files do not align them, and the compiler
/// vectorises only what it knows not to overlap.
template <class Block, class Placement>
class BlockStorage {
 public:
  static_assert(sizeof(Block) == Block::kBytes);
  static constexpr int kElements = Block::kElements;
  static constexpr int kBytes = Block::kBytes;

  static Layout layout(const PackedMatrix& /*matrix*/) { return Block::kLayout; }

  static PackedSizes sizes(const PackedMatrix& matrix) {
    return {.data = matrix.rows * (matrix.cols / kElements) * uint64_t{sizeof(Block)}};
  }

  [[gnu::flatten]] static void unpack(const PackedMatrix& matrix, int64_t row, UnpackedRow& out) {
    const int64_t count = matrix.cols / kElements;
    for (int64_t i = 0; i < count; ++i) {
      Block block = Placement::load(matrix.data.data(), row * count + i, matrix.rows * count);
      typename Block::Fields fields;
      block.wire(wiring::kUnpack, fields);
      pair_up(fields, out, i,
              [](const auto& field, auto* place) { store_unaligned(place, field); });
    }
  }

  [[gnu::flatten]] static void pack(const UnpackedRow& in, const PackedMatrix& matrix, int64_t row,
                                    PackedArrays out) {
    const int64_t count = matrix.cols / kElements;
    for (int64_t i = 0; i < count; ++i) {
      typename Block::Fields fields;
      pair_up(fields, in, i,
              []<class T>(T& field, auto* place) { field = load_unaligned<T>(place); });
      Block block{};
      block.wire(wiring::kPack, fields);
      Placement::store(block, out.data, row * count + i, matrix.rows * count);
    }
  }

 private:
  /// Calls `copy` with each field that the scheme has and its place in a row.
  static void pair_up(typename Block::Fields& fields, auto& row, int64_t index, auto copy) {
    constexpr Scheme kScheme = scheme_of(Block::kLayout.scheme);
    constexpr bool kOffsets = kScheme.offset != OffsetKind::None;
    if constexpr (kScheme.has_grid())
      copy(fields.indices, &row.indices[index * fields.indices.size()]);
    if constexpr (!kScheme.has_grid() || kScheme.grid.signs)
      copy(fields.codes, &row.codes[index * fields.codes.size()]);
    copy(fields.scales, &row.scales[index * fields.scales.size()]);
    if constexpr (kOffsets) copy(fields.offsets, &row.offsets[index * fields.offsets.size()]);
    if constexpr (kScheme.has_supers()) {
      static_assert(kElements == kSuperGroup);
      copy(fields.super_scale, &row.super_scales[index]);
      if constexpr (kOffsets) copy(fields.super_offset, &row.super_offsets[index]);
    }
  }
};

template <class Block, template <class> class Placement = Consecutive>
inline constexpr Storage kBlocks = storage_of<BlockStorage<Block, Placement<Block>>>();

}  // namespace packdot
