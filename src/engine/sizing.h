#pragma once

#include <memory>

#include "models/decoder.h"
#include "packdot/engine.h"

namespace packdot {

struct Decoders {
  Decoder model;
  std::unique_ptr<Decoder> draft;  ///< null without a draft model
};

/// Loads the models with caches that fit the memory which is then free, and fills in the options.
Decoders sized_decoders(const Checkpoint& checkpoint, const Device& device, EngineOptions& options);

}  // namespace packdot
