// The formats whose codes, scales and zero points or biases are three plain arrays, and whose group
// is a matter of choice. A row may have any length.
#pragma once

#include "formats/codec.h"

namespace packdot {

extern const Storage kZeroPoints, kZeroPointsTransposed, kInt8ZeroPoints;
extern const Storage kAffine1, kAffine2, kAffine4, kAffine8;
extern const Storage kFp8Groups;

/// Gives a row of a matrix that is `like` this the scales of its groups.
void set_group_scales(const PackedMatrix& like, std::span<const float> scales, UnpackedRow& row);

}  // namespace packdot
