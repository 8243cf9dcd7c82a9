// Moves single rows into the tiles of layout.h, and back.
#pragma once

#include <cstddef>

#include "backends/cuda/layout.h"
#include "formats/unpack.h"

namespace packdot::cuda {

/// Adds a row to a tile that started as zeros. `position` is 2g for row g of the tile, and 2g + 1
/// for row g + 8. It leaves `row` as the device holds it, with the scale that belongs to that.
void pack_row(SchemeId id, const TiledMatrix& matrix, UnpackedRow& row, int position,
              std::byte* tile);

/// The inverse, apart from the row's scale.
void unpack_row(SchemeId id, const TiledMatrix& matrix, const std::byte* tile, int position,
                UnpackedRow& row);

}  // namespace packdot::cuda
