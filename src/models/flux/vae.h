#pragma once

#include <span>
#include <vector>

#include "models/flux/vae_ops.h"
#include "packdot/picture.h"

namespace packdot::flux {

/// The decoder of the VAE.
///
/// Its trunk, which holds the attention, is small and always sees the whole picture. The levels
/// after it take 2 KB for each pixel, so a large picture goes through them in tiles. Those overlap
/// by all that a pixel depends on, and share the statistics of their norms, so they meet without
/// seams. The statistics are then those of a mosaic of samples, which is the only approximation.
class Vae {
 public:
  Vae(const Checkpoint& checkpoint, VaeConfig config, Device device, int tile);

  static void check_tile(int tile);

  const VaeConfig& config() const { return config_; }
  Picture decode(std::span<const float> latent, LatentGrid grid) const;

 private:
  /// [2 rows · 2 cols, latent_channels], with the statistics of the latent undone.
  std::vector<float> unpatchified(std::span<const float> latent, LatentGrid grid) const;
  Buffer run_trunk(std::span<const float> latent, LatentGrid grid) const;

  Device device_;
  VaeConfig config_;
  int tile_;
  VaeLayers layers_;
  std::vector<float> latent_means_;
  std::vector<float> latent_deviations_;
};

}  // namespace packdot::flux
