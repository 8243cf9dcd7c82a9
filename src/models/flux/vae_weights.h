#pragma once

#include <map>
#include <string>

#include "models/flux/shapes.h"

namespace packdot::flux {

/// A convolution or a norm.
struct VaeLayer {
  Matrix taps;
  Buffer gains;
  Buffer bias;
  Buffer factors;  ///< of a norm: what it last measured
};

/// By the names of their tensors.
using VaeLayers = std::map<std::string, VaeLayer>;

VaeLayers load_vae_layers(const Checkpoint& checkpoint, const VaeConfig& config,
                          const Device& device);

}  // namespace packdot::flux
