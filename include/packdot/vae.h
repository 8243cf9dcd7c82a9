// FLUX.2's VAE, between pictures and latents, for a caller that has no ImagePipeline.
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

/// Refuses a size that is not a multiple of 16, or has more than kMostImageTokens.
PACKDOT_API void check_picture_size(PictureSize size);

enum class VaePrecision : uint8_t {
  Fastest,  ///< bf16 on CUDA, and f32 elsewhere
  Stored,   ///< f32 on CUDA too, unless the weights are bf16
};

class PACKDOT_API VaeDecoder {
 public:
  /// Takes what open_image_part gives for the VAE. A picture of more than `tile` pixels squared
  /// goes through it in strips, which take less memory and give the same result.
  VaeDecoder(const Checkpoint& checkpoint, const Device& device, int tile = kDefaultVaeTile,
             VaePrecision precision = VaePrecision::Fastest);
  VaeDecoder(VaeDecoder&&) noexcept;
  VaeDecoder& operator=(VaeDecoder&&) noexcept;
  ~VaeDecoder();

  /// `latent` is [grid.tokens(), latent_channels], as in Denoised.
  Picture decode(std::span<const float> latent, LatentGrid grid);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

class PACKDOT_API VaeEncoder {
 public:
  /// As for VaeDecoder.
  VaeEncoder(const Checkpoint& checkpoint, const Device& device, int tile = kDefaultVaeTile,
             VaePrecision precision = VaePrecision::Fastest);
  VaeEncoder(VaeEncoder&&) noexcept;
  VaeEncoder& operator=(VaeEncoder&&) noexcept;
  ~VaeEncoder();

  /// The mean of the picture's distribution of latents. Its size must pass check_picture_size.
  Latent encode(const Picture& picture);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot
