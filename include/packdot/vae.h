// The decoder of FLUX.2's VAE: from a latent to a picture.
#pragma once

#include <memory>
#include <span>

#include "packdot/checkpoint.h"
#include "packdot/denoiser.h"
#include "packdot/device.h"
#include "packdot/export.h"
#include "packdot/picture.h"

namespace packdot {

inline constexpr int kDefaultVaeTile = 1536;

/// For a caller that has a Denoiser, or latents, and no ImagePipeline.
class PACKDOT_API VaeDecoder {
 public:
  /// Takes what open_image_part gives for the VAE. It decodes at most `tile` pixels squared at
  /// once, and larger pictures in tiles.
  VaeDecoder(const Checkpoint& checkpoint, const Device& device, int tile = kDefaultVaeTile);
  VaeDecoder(VaeDecoder&&) noexcept;
  VaeDecoder& operator=(VaeDecoder&&) noexcept;
  ~VaeDecoder();

  /// `latent` is [grid.tokens(), latent_channels], as in Denoised.
  Picture decode(std::span<const float> latent, LatentGrid grid);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot
