// The names and shapes of the tensors of FLUX.2's transformer and VAE.
#pragma once

#include <string>
#include <vector>

#include "packdot/denoiser.h"

namespace packdot::flux {

inline constexpr int kRopeAxes = 4;

/// Finds the sizes, and checks every tensor against them without reading any.
DenoiserConfig transformer_config(const Checkpoint& checkpoint);
/// With no types and no data.
std::vector<CheckpointTensor> transformer_tensors(const DenoiserConfig& config);

/// The defaults are those of FLUX.2.
struct VaeConfig {
  int latent_channels = 32;                        ///< a quarter of a token's
  std::vector<int> widths = {512, 512, 256, 128};  ///< of each level, from the coarsest on
  int blocks = 3;                                  ///< in a level
  int groups = 32;
  float latent_eps = 1e-4F;

  int levels() const { return static_cast<int>(widths.size()); }
  /// Pixels along one side of a latent pixel, of which a token has 2×2.
  int zoom() const { return 1 << (levels() - 1); }
  int token_pixels() const { return 2 * zoom(); }
  /// Files count the levels from the finest.
  std::string level_name(int level) const;
};

VaeConfig vae_config(const Checkpoint& checkpoint);
std::vector<CheckpointTensor> vae_tensors(const VaeConfig& config);

}  // namespace packdot::flux
