#pragma once

#include <cstdint>

#include "packdot/indexer.h"

namespace packdot {

/// A pool of index keys in either of its forms. Head h of page p is row p · heads + h of both.
struct IndexBlocks {
  static constexpr int kCodeBytes = kBlockTokens * kIndexBytes;

  IndexBlocks(const IndexPages& index, const IndexFormat& format)
      : shape_(scales_shape(format, kBlockTokens, 1)) {
    const int64_t scale_bytes = shape_.rows * shape_.cols;
    const int64_t blocks = index.pages() * index.heads;
    codes = index.is_joined() ? index.joined.slice_cols(0, kCodeBytes)
                              : reshaped(index.keys.codes, blocks, kCodeBytes);
    scales = index.is_joined() ? index.joined.slice_cols(kCodeBytes, scale_bytes)
                               : reshaped(index.keys.scales, blocks, scale_bytes);
  }

  /// The 128 keys of a block.
  IndexVectors operator[](int64_t block) const {
    return {reshaped(codes, kBlockTokens, kIndexBytes, block),
            reshaped(scales, shape_.rows, shape_.cols, block)};
  }

  Tensor codes;
  Tensor scales;

 private:
  static Tensor reshaped(const Tensor& bytes, int64_t rows, int64_t cols, int64_t from_row = 0) {
    return {bytes.memory, DType::U8, rows, cols, cols, bytes.offset + from_row * bytes.stride};
  }

  ScalesShape shape_;  ///< of a block's scales
};

}  // namespace packdot
