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

/// Calls `body(index in the latent, channel of its token, latent pixel)`. There, a token's channel
/// c is channel c / 4.
void for_each_value(LatentGrid grid, int64_t channels, const auto& body) {
  const int64_t width = pixels_of(grid).width;
  for (int64_t token = 0; token < grid.tokens(); ++token) {
    const int64_t corner = token / grid.cols * 2 * width + token % grid.cols * 2;
    for (int64_t c = 0; c < channels; ++c)
      body(token * channels + c, c, corner + c / 2 % 2 * width + c % 2);
  }
}

}  // namespace

namespace flux {

/// A network, and the statistics that normalise each channel of a token.
struct LoadedHalf {
  LoadedHalf(const Checkpoint& checkpoint, VaeHalf half, const Device& device, int tile,
             VaePrecision precision)
      : network(checkpoint, vae_config(checkpoint, half), device, tile, precision),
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

VaeDecoder::VaeDecoder(const Checkpoint& checkpoint, const Device& device, int tile,
                       VaePrecision precision) {
  check_vae_tile(tile);
  state_ = std::make_unique<State>(checkpoint, VaeHalf::Decoder, device, tile, precision);
}

VaeDecoder::VaeDecoder(VaeDecoder&&) noexcept = default;
VaeDecoder& VaeDecoder::operator=(VaeDecoder&&) noexcept = default;
VaeDecoder::~VaeDecoder() = default;

Picture VaeDecoder::decode(std::span<const float> latent, LatentGrid grid) {
  const State& vae = *state_;
  check_grid(grid);
  check_values("the latent", latent, grid.tokens() * vae.channels);
  std::vector<float> pixels(latent.size());
  for_each_value(grid, vae.channels, [&](int64_t i, int64_t c, int64_t pixel) {
    pixels[pixel * (vae.channels / 4) + c / 4] = latent[i] * vae.deviations[c] + vae.means[c];
  });
  const int side = vae.network.config().token_pixels();
  Picture picture = {{grid.cols * side, grid.rows * side}};
  picture.rgb.resize(size_t{3} * picture.width * picture.height);
  uint8_t* next = picture.rgb.data();
  int64_t others = 0;
  vae.network.run(pixels, pixels_of(grid), [&](std::span<const float> values) {
    others += count_not_finite(values);
    next = std::ranges::transform(values, next, [](float value) { return to_byte(value); }).out;
  });
  check_finite("the decoded picture", others, std::ssize(picture.rgb));
  return picture;
}

struct VaeEncoder::State : LoadedHalf {
  using LoadedHalf::LoadedHalf;
};

VaeEncoder::VaeEncoder(const Checkpoint& checkpoint, const Device& device, int tile,
                       VaePrecision precision) {
  check_vae_tile(tile);
  state_ = std::make_unique<State>(checkpoint, VaeHalf::Encoder, device, tile, precision);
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
  for_each_value(grid, vae.channels, [&](int64_t i, int64_t c, int64_t pixel) {
    const float mean = pixels[pixel * (vae.channels / 2) + c / 4];
    latent.values[i] = (mean - vae.means[c]) / vae.deviations[c];
  });
  check_values("the encoded picture", latent.values, std::ssize(latent.values));
  return latent;
}

}  // namespace packdot
