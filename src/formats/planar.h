// The formats without blocks: their codes, scales and zero points are plain arrays, and a row may
// have any length.
#pragma once

#include "formats/codec.h"

namespace packdot {

extern const Storage kDenseF32, kDenseF16, kDenseBf16;
extern const Storage kZeroPoints, kZeroPointsTransposed;
extern const Storage kInt8Rows;

}  // namespace packdot
