#pragma once

#include <vector>

#include "models/flux/vae_weights.h"

namespace packdot::flux {

/// The ops of one half of the VAE's decoder for a picture of one size, with their memory.
struct VaePass {
  Tensor input;  ///< both have a row for each pixel; the latent and the picture are F32
  Tensor output;
  std::vector<Op> ops;
  std::vector<Buffer> memory;
};

/// The sizes are those of the input, in latent pixels.
VaePass vae_trunk(const Device& device, const VaeConfig& config, const VaeLayers& layers,
                  int height, int width);
VaePass vae_levels(const Device& device, const VaeConfig& config, const VaeLayers& layers,
                   int height, int width);

/// How far, in latent pixels, the input of the levels reaches into their output.
int reach_of_levels(const VaeConfig& config);

}  // namespace packdot::flux
