// The names and shapes of the tensors of FLUX.2's transformer.
#pragma once

#include <string_view>
#include <vector>

#include "packdot/denoiser.h"

namespace packdot::flux {

inline constexpr int kRopeAxes = 4;

/// Finds the sizes, and checks every tensor against them without reading any.
DenoiserConfig transformer_config(const Checkpoint& checkpoint);
/// With no types and no data.
std::vector<CheckpointTensor> transformer_tensors(const DenoiserConfig& config);

/// How many numbers from 0 on follow `before` in the names of tensors.
int count_of(const Checkpoint& checkpoint, std::string_view before);

}  // namespace packdot::flux
