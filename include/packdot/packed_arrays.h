// The arrays of a PackedMatrix, for callers that fill them themselves or keep them elsewhere.
#pragma once

#include <cstdint>

#include "packdot/export.h"
#include "packdot/format.h"

namespace packdot {

/// The bytes in each array.
struct PackedSizes {
  uint64_t data = 0;
  uint64_t scales = 0;
  uint64_t zeros = 0;
};

/// The sizes that a matrix's format, shape and options call for; its arrays are not looked at.
/// Refuses a shape that the format cannot hold.
PACKDOT_API PackedSizes packed_sizes(const PackedMatrix& matrix);

/// Refuses a matrix whose arrays do not have its packed_sizes().
PACKDOT_API void validate(const PackedMatrix& matrix);

/// What a copy of a matrix is like once its rows have been unpacked and packed again.
/// Device::adopt takes this.
PACKDOT_API PackedMatrix without_arrays(const PackedMatrix& matrix);

/// The same matrix, in memory of its own.
PACKDOT_API PackedMatrix owning_copy(PackedMatrix matrix);

}  // namespace packdot
