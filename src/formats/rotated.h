#pragma once

#include "packdot/format.h"

namespace packdot {

/// Quantises the weights for a Linear with this `rotation`, which may be 0.
PackedMatrix quantize_rotated(const PackedMatrix& source, int rotation, Format format,
                              const QuantizeOptions& options = {});
/// The same with a multiplier of the caller's choice. With 1, the bytes are ggml's.
PackedMatrix quantize_scaled(const PackedMatrix& source, float multiplier, int rotation,
                             Format format, const QuantizeOptions& options = {});

}  // namespace packdot
