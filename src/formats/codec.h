// What this layer knows about one format. Everything passes through UnpackedRow: decoding is
// `unpack` then decode_row, and quantising is `quantize` then `pack`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "core/math.h"
#include "formats/catalog.h"
#include "formats/unpack.h"

namespace packdot {

/// The arrays of a matrix that is being written.
struct PackedArrays {
  std::byte* data;
  std::byte* scales;
  std::byte* zeros;
};

/// Where a format puts its bits.
struct Storage {
  int block_elements;
  int block_bytes;
  bool has_groups;
  Layout (*layout)(const PackedMatrix& matrix);
  PackedSizes (*sizes)(const PackedMatrix& matrix);
  void (*unpack)(const PackedMatrix& matrix, int64_t row, UnpackedRow& out);
  /// The zero points of `out` start as zero bytes.
  void (*pack)(const UnpackedRow& in, const PackedMatrix& matrix, int64_t row, PackedArrays out);
};

template <class T>
constexpr Storage storage_of() {
  return {T::kElements, T::kBytes, requires {T::kLargestGroup;
}
, T::layout, T::sizes, T::unpack, T::pack
};  // namespace packdot
}

/// Chooses the codes and scales of one row of finite values, padded with zeros to whole groups.
using Quantizer = void(Layout layout, std::span<const float> values, UnpackedRow& out);

struct Codec {
  Format format;
  std::string_view name;
  int gguf_id;
  const Storage& storage;
  Quantizer* quantize;  ///< null if the format is read-only
};

const Codec& codec_of(Format format);

/// How many rows a thread takes at a time.
constexpr int64_t rows_in_run(int64_t cols) { return ceil_div(int64_t{1} << 17, cols); }

/// Fills in one unpacked row.
using RowMaker = std::function<void(int64_t row, UnpackedRow& out)>;

/// Packs the rows of a new matrix on several threads; `like` has all of it but the arrays. Each run
/// of rows calls `start` for a maker of its own, which can therefore keep scratch memory.
PackedMatrix build_matrix(const PackedMatrix& like, int threads,
                          const std::function<RowMaker(Layout)>& start);

/// What a quantiser makes: zero points come with f16 scales, and have 4 bits.
inline PackedMatrix new_matrix(Format format, int64_t rows, int64_t cols, int group) {
  return without_arrays({.format = format, .rows = rows, .cols = cols, .group = group});
}

}  // namespace packdot
