// GGUF's `.scale` tensors, which hold a matrix's multiplier, or that of each of its experts.
#pragma once

#include <optional>
#include <vector>

#include "packdot/checkpoint.h"

namespace packdot {

/// The values that its `.scale` tensor would have.
int64_t multiplier_count(const CheckpointTensor& tensor);

/// The multiplier of each of `count` equal runs of rows. Nothing if it varies within one.
std::optional<std::vector<float>> multipliers_of(const PackedMatrix& matrix, int64_t count);

/// `matrix` with a multiplier for each of some equal runs of its rows, in place of its own.
PackedMatrix with_multipliers(PackedMatrix matrix, const std::vector<float>& multipliers);

/// Makes each tensor's `read` apply its `.scale`.
void apply_tensor_scales(Checkpoint& model);

/// Whether a `.scale` is a weight of Gemma 4's router: that of its input, or that of each expert,
/// which multiplies its share. Reading does not apply those.
bool is_routing_scale(const Checkpoint& model, std::string_view name);

}  // namespace packdot
