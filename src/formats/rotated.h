#pragma once

#include "packdot/format.h"

namespace packdot {

/// Quantises the weights for a Linear with this `rotation`, which may be 0.
PackedMatrix quantize_rotated(const PackedMatrix& source, int rotation, Format format,
                              const QuantizeOptions& options = {});

}  // namespace packdot
