#pragma once

#include "models/decoder.h"
#include "packdot/engine.h"

namespace packdot {

/// Loads a model with a cache that fits the memory which is then free, and fills in the options.
Decoder sized_decoder(const Checkpoint& checkpoint, const Device& device, EngineOptions& options);

}  // namespace packdot
