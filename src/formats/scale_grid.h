#pragma once

#include <cstddef>
#include <cstdint>

#include "core/math.h"
#include "packdot/indexer.h"

namespace packdot {

/// Finds the scales of index vectors in either layout, on the host or on a device. Both layouts
/// keep them in quads: runs of four.
class ScaleGrid {
 public:
  static constexpr int kQuad = 4;

  ScaleGrid() = default;
  ScaleGrid(const Tensor& scales, const IndexFormat& format, int64_t rows)
      : data_(scales.row(0)),
        quads_(scales_per_vector(format.elements) / kQuad),
        tiled_(format.layout == ScaleLayout::Preordered),
        pitch_(scales.stride),
        tiles_(ceil_div(rows, kBlockTokens)) {}

  constexpr int quads() const { return quads_; }
  /// Whether rows are padded to whole blocks.
  constexpr bool tiled() const { return tiled_; }

  /// The same grid, `bytes` further on.
  constexpr ScaleGrid after(int64_t bytes) const {
    ScaleGrid moved = *this;
    moved.data_ += bytes;
    return moved;
  }

  constexpr std::byte* quad(int64_t row, int64_t head, int index) const {
    if (!tiled_) return data_ + row * pitch_ + (head * quads_ + index) * kQuad;
    return data_ + (head * tiles_ + row / kBlockTokens) * pitch_ +
           (index * kBlockTokens + row % 32 * 4 + row / 32 % 4) * kQuad;
  }

  constexpr std::byte& scale(int64_t row, int64_t head, int group) const {
    return quad(row, head, group / kQuad)[group % kQuad];
  }

 private:
  std::byte* data_ = nullptr;
  int quads_ = 0;
  bool tiled_ = false;
  int64_t pitch_ = 0;
  int64_t tiles_ = 0;  ///< for each head
};

}  // namespace packdot
