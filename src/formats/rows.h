// Packed matrices made from the rows of others.
#pragma once

#include <cstdint>
#include <span>

#include "packdot/format.h"

namespace packdot {

/// Loses nothing, and shares the bytes where the format keeps each row together.
PackedMatrix slice_rows(const PackedMatrix& matrix, int64_t first, int64_t count, int threads = 0);

/// The parts have one format, width and multiplier.
PackedMatrix stack_rows(std::span<const PackedMatrix> parts);

/// Quantises the weights for a Linear with this `rotation`, which may be 0.
PackedMatrix quantize_rotated(const PackedMatrix& source, int rotation, Format format,
                              const QuantizeOptions& options = {});

}  // namespace packdot
