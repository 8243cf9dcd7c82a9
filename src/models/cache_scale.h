// Keeps a layer's keys and values within the range of the f16 cache. They are multiplied by a power
// of two that a later step divides out again, which changes no result.
#pragma once

#include <span>
#include <vector>

#include "packdot/format.h"

namespace packdot {

/// How large the outputs of `samples` evenly spaced rows are, for a normalised input that `norm`
/// has then multiplied, unless it is empty.
std::vector<float> output_sizes(const PackedMatrix& weights, int64_t samples,
                                std::span<const float> norm, int threads);

/// The factor for channels of these sizes. It is 1 where f16 holds them well, as in nearly every
/// model.
float cache_scale(std::vector<float> sizes);

}  // namespace packdot
