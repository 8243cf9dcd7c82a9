#pragma once

#include <map>
#include <string>

#include "io/quantized/settings.h"
#include "io/safetensors.h"

namespace packdot::quantized {

/// By the names that they would have in floats.
using Matrices = std::map<std::string, CheckpointTensor>;

/// Takes the tensors of every quantised matrix out of `stored`, and those that only serve engines
/// that round activations or the KV cache.
Matrices take_matrices(const Settings& settings, StoredTensors& stored);

}  // namespace packdot::quantized
