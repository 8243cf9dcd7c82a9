#include "models/flux/vae.h"
#include "packdot/vae.h"

namespace packdot {

struct VaeDecoder::State : flux::Vae {
  using Vae::Vae;
};

VaeDecoder::VaeDecoder(const Checkpoint& checkpoint, const Device& device, int tile) {
  flux::Vae::check_tile(tile);
  state_ = std::make_unique<State>(checkpoint, flux::vae_config(checkpoint), device, tile);
}

VaeDecoder::VaeDecoder(VaeDecoder&&) noexcept = default;
VaeDecoder& VaeDecoder::operator=(VaeDecoder&&) noexcept = default;
VaeDecoder::~VaeDecoder() = default;

Picture VaeDecoder::decode(std::span<const float> latent, LatentGrid grid) {
  return state_->decode(latent, grid);
}

}  // namespace packdot
