#pragma once

#include <map>
#include <string>

#include "models/flux/vae_shapes.h"
#include "packdot/vae.h"

namespace packdot::flux {

struct VaeWeights {
  /// A convolution or a norm.
  struct Part {
    Matrix taps;
    Buffer gains;
    Buffer bias;
    Buffer factors;  ///< of a norm: what it last measured
  };

  VaeWeights(const Checkpoint& checkpoint, const VaeConfig& config, const Device& device,
             VaePrecision precision);

  std::map<std::string, Part> parts;  ///< by the names of their tensors
  int groups;
  DType activations;
};

}  // namespace packdot::flux
