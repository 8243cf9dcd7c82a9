// The multiplier that keeps a matrix within the range of its format's scales.
#pragma once

#include "packdot/format.h"

namespace packdot {

/// The power of two by which `quantize` divides the weights, and which becomes their multiplier.
float tensor_scale(const PackedMatrix& source, Format format, int threads);

}  // namespace packdot
