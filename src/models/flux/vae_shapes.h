// The layers of FLUX.2's VAE as data, from which its tensors and its ops both follow.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "packdot/checkpoint.h"

namespace packdot::flux {

enum class VaeHalf : uint8_t { Decoder, Encoder };

/// The defaults are those of FLUX.2's decoder.
struct VaeConfig {
  int latent_channels = 32;                        ///< a quarter of a token's
  std::vector<int> widths = {512, 512, 256, 128};  ///< of each level, from the coarsest on
  int blocks = 3;                                  ///< in a level
  int groups = 32;
  float latent_eps = 1e-4F;
  VaeHalf half = VaeHalf::Decoder;

  int levels() const { return static_cast<int>(widths.size()); }
  /// Pixels along one side of a latent pixel, of which a token has 2×2.
  int zoom() const { return 1 << (levels() - 1); }
  int token_pixels() const { return 2 * zoom(); }
};

struct VaeLayer {
  enum class Kind : uint8_t {
    Pointwise,   ///< the 1×1 convolution next to the latent
    Input,       ///< a 3×3 convolution
    Residual,    ///< two of those, each after a norm and SiLU
    Attention,   ///< one head over all pixels
    Upsample,    ///< each pixel becomes 2×2 before a convolution
    Downsample,  ///< a convolution with a stride of 2
    Output,      ///< a norm, SiLU and a convolution
  };

  Kind kind;
  std::string name;
  int64_t inputs;  ///< channels
  int64_t outputs;
  int level;  ///< for a layer between two, the finer
};

/// In the order in which they run.
std::vector<VaeLayer> vae_layers(const VaeConfig& config);
/// With no types and no data.
std::vector<CheckpointTensor> vae_tensors(const VaeConfig& config);

bool has_vae_encoder(const Checkpoint& checkpoint);
/// Finds the sizes of one half, and checks its tensors against them without reading any.
VaeConfig vae_config(const Checkpoint& checkpoint, VaeHalf half = VaeHalf::Decoder);

}  // namespace packdot::flux
