// Layers of the VAE on a picture that is too large to go through them at once.
#pragma once

#include <deque>

#include "models/flux/vae_ops.h"

namespace packdot::flux {

/// The activations of a whole picture. Each strip of rows has its own buffer, so that it can be
/// freed once it has been read.
struct FeatureMap {
  struct Strip {
    int64_t first;  ///< row
    int64_t end;
    Buffer pixels;
  };

  DType type() const { return strips.front().pixels.tensor().type; }
  /// Queues the copy of as many rows as `to` holds.
  void copy_rows(const Device& device, int64_t first, const Tensor& to) const;

  PixelGrid grid;
  std::deque<Strip> strips;
};

/// Runs one layer, or an Upsample and the layer after it, on `rows` rows of `x` at a time. The
/// result is that of a single pass: strips overlap by all that a pixel depends on, and each norm is
/// first measured over all of them, for which the ops before it run once more.
FeatureMap run_in_strips(const Device& device, const VaeWeights& weights,
                         std::span<const VaeLayer> layers, FeatureMap x, int64_t rows);

}  // namespace packdot::flux
