// Keeps a layer's keys and values within the range of the f16 cache. A power of two moves from the
// keys to the queries, or from the values to the output matrix, which changes no result.
#pragma once

#include <span>

#include "packdot/format.h"

namespace packdot {

/// The size of the larger outputs of `weights`, for an input that has been through `norm`. A few
/// rows tell.
float typical_output(const PackedMatrix& weights, std::span<const float> norm,
                     std::span<const float> bias);

/// What brings numbers of this size near 1. It is 1 where f16 holds them well, as in nearly every
/// model.
float cache_scale(float typical);

}  // namespace packdot
