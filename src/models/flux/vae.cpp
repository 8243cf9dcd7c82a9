// From pictures to the tokens of a latent, and back.
#include "packdot/vae.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/check.h"
#include "io/picture_checks.h"
#include "models/flux/checks.h"
#include "models/flux/vae_network.h"
#include "models/tensor_index.h"

namespace packdot {

using namespace flux;

namespace {

uint8_t to_byte(float value) {
  // Adding 2^23 rounds as lrint does, and vectorises.
  const float level = 255 * std::min(std::max(value / 2 + 0.5F, 0.0F), 1.0F);
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(level + 0x1p23F));
}

float from_byte(uint8_t level) { return static_cast<float>(level) / 255 * 2 - 1; }

PixelGrid pixels_of(LatentGrid grid) { return {int64_t{2} * grid.rows, int64_t{2} * grid.cols}; }

/// The latent pixel that a token's channel `c` stands for. There it is channel c / 4.
int64_t pixel_of(LatentGrid grid, int64_t token, int64_t c) {
  return (token / grid.cols * 2 + c / 2 % 2) * 2 * grid.cols + token % grid.cols * 2 + c % 2;
}

}  // namespace

namespace flux {

/// A network, and the statistics that normalise each channel of a token.
struct LoadedHalf {
  LoadedHalf(const Checkpoint& checkpoint, VaeHalf half, const Device& device, int tile)
      : network(checkpoint, vae_config(checkpoint, half), device, tile),
        channels(int64_t{4} * network.config().latent_channels) {
    TensorIndex index(checkpoint);
    means = index.floats("bn.running_mean", channels);
    for (const float variance : index.floats("bn.running_var", channels)) {
      check(variance >= 0, "tensor bn.running_var holds a negative value");
      deviations.push_back(std::sqrt(variance + network.config().latent_eps));
    }
  }

  VaeNetwork network;
  int64_t channels;
  std::vector<float> means;
  std::vector<float> deviations;
};

}  // namespace flux

struct VaeDecoder::State : LoadedHalf {
  using LoadedHalf::LoadedHalf;
};

VaeDecoder::VaeDecoder(const Checkpoint& checkpoint, const Device& device, int tile) {
  check_vae_tile(tile);
  state_ = std::make_unique<State>(checkpoint, VaeHalf::Decoder, device, tile);
}

VaeDecoder::VaeDecoder(VaeDecoder&&) noexcept = default;
VaeDecoder& VaeDecoder::operator=(VaeDecoder&&) noexcept = default;
VaeDecoder::~VaeDecoder() = default;

Picture VaeDecoder::decode(std::span<const float> latent, LatentGrid grid) {
  const State& vae = *state_;
  check_grid(grid);
  check_values("the latent", latent, grid.tokens() * vae.channels);
  std::vector<float> pixels(latent.size());
  for (int64_t token = 0; token < grid.tokens(); ++token) {
    for (int64_t c = 0; c < vae.channels; ++c) {
      pixels[pixel_of(grid, token, c) * (vae.channels / 4) + c / 4] =
          latent[token * vae.channels + c] * vae.deviations[c] + vae.means[c];
    }
  }
  pixels = vae.network.run(pixels, pixels_of(grid));
  check_values("the decoded picture", pixels, std::ssize(pixels));
  const int side = vae.network.config().token_pixels();
  Picture picture = {{grid.cols * side, grid.rows * side}, std::vector<uint8_t>(pixels.size())};
  std::ranges::transform(pixels, picture.rgb.begin(), to_byte);
  return picture;
}

struct VaeEncoder::State : LoadedHalf {
  using LoadedHalf::LoadedHalf;
};

VaeEncoder::VaeEncoder(const Checkpoint& checkpoint, const Device& device, int tile) {
  check_vae_tile(tile);
  state_ = std::make_unique<State>(checkpoint, VaeHalf::Encoder, device, tile);
}

VaeEncoder::VaeEncoder(VaeEncoder&&) noexcept = default;
VaeEncoder& VaeEncoder::operator=(VaeEncoder&&) noexcept = default;
VaeEncoder::~VaeEncoder() = default;

Latent VaeEncoder::encode(const Picture& picture) {
  const State& vae = *state_;
  check_picture("encode", picture);
  check_picture_size(picture);
  const int side = vae.network.config().token_pixels();
  const LatentGrid grid = {picture.height / side, picture.width / side};
  check_grid(grid);
  std::vector<float> pixels(picture.rgb.size());
  std::ranges::transform(picture.rgb, pixels.begin(), from_byte);
  // Each pixel has its means, and then variances, which the model does not use.
  pixels = vae.network.run(pixels, pixels_of(grid));
  Latent latent = {grid, std::vector<float>(grid.tokens() * vae.channels)};
  for (int64_t token = 0; token < grid.tokens(); ++token) {
    for (int64_t c = 0; c < vae.channels; ++c) {
      const float mean = pixels[pixel_of(grid, token, c) * (vae.channels / 2) + c / 4];
      latent.values[token * vae.channels + c] = (mean - vae.means[c]) / vae.deviations[c];
    }
  }
  check_values("the encoded picture", latent.values, std::ssize(latent.values));
  return latent;
}

}  // namespace packdot
