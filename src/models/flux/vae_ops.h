#pragma once

#include <span>
#include <vector>

#include "models/flux/vae_weights.h"

namespace packdot::flux {

struct PixelGrid {
  int64_t height;
  int64_t width;

  int64_t pixels() const { return height * width; }
};

/// The ops of some layers of the VAE for a picture of one size, with their memory.
struct VaePass {
  Tensor input;  ///< it has a row for each pixel, as the output does
  Buffer output;
  PixelGrid output_grid;
  std::vector<Op> ops;
  std::vector<Buffer> slots;    ///< which hold the activations
  std::vector<Buffer> indices;  ///< of GatherRows
};

/// `slots` may be those of a pass over the same layers and at least as many rows.
VaePass vae_pass(const Device& device, const VaeWeights& weights, std::span<const VaeLayer> layers,
                 PixelGrid grid, DType input, std::vector<Buffer> slots = {});

}  // namespace packdot::flux
