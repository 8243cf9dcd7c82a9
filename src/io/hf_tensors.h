#pragma once

#include <vector>

#include "families/hf_config.h"
#include "io/quantized/settings.h"
#include "io/safetensors.h"

namespace packdot {

/// Takes the tensors that a config calls for, and no others, and gives them GGUF's names and order.
std::vector<CheckpointTensor> import_hf_tensors(HfConfig& config, const StoredTensors& stored);

/// Refuses a variant that is not supported.
quantized::Settings quantization_of(const HfConfig& config);

/// Whether they were saved without the class that adds the head, as embedding models are.
bool is_bare_decoder(const StoredTensors& stored);

}  // namespace packdot
