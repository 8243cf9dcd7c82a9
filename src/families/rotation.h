// The keys prism.hadamard.*, which name the weights that take a rotated input.
#pragma once

#include "packdot/model_spec.h"

namespace packdot {

/// Refuses keys that are malformed, or of another transform.
RotationSpec rotation_of(const Metadata& metadata);

/// Refuses a rotation that the model's tensors cannot have.
void check_rotation(const ModelSpec& spec);

}  // namespace packdot
