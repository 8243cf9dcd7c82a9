#include "models/flux/vae.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/check.h"
#include "models/flux/checks.h"
#include "models/flux/cuts.h"
#include "models/tensor_index.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

constexpr int kSmallestTile = 256;
constexpr int kLargestTile = 4096;

/// The longest side of a window along `length`, if the other side is `across`.
int longest_side(int length, int across, int side) {
  const int64_t area = int64_t{side} * side;
  if (int64_t{length} * across <= area) return length;
  return across < side ? static_cast<int>(area / across) : side;
}

uint8_t to_byte(float value) {
  // Adding 2^23 rounds as lrint does, and vectorises.
  const float level = 255 * std::min(std::max(value / 2 + 0.5F, 0.0F), 1.0F);
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(level + 0x1p23F));
}

/// `pixels` are those of the window, `width` in a row.
void paste(std::span<const float> pixels, int64_t width, Cuts::Piece down, Cuts::Piece across,
           int64_t zoom, Picture& picture) {
  for (int64_t row = down.first * zoom; row < down.end * zoom; ++row) {
    const int64_t first = (row - down.start * zoom) * width + (across.first - across.start) * zoom;
    std::ranges::transform(pixels.subspan(3 * first, 3 * zoom * (across.end - across.first)),
                           &picture.rgb[3 * (row * picture.width + across.first * zoom)], to_byte);
  }
}

}  // namespace

void Vae::check_tile(int tile) {
  check(tile >= kSmallestTile && tile <= kLargestTile,
        "the VAE's tile must be {} to {} pixels, not {}", kSmallestTile, kLargestTile, tile);
}

Vae::Vae(const Checkpoint& checkpoint, VaeConfig config, Device device, int tile)
    : device_(std::move(device)),
      config_(std::move(config)),
      tile_(tile),
      layers_(load_vae_layers(checkpoint, config_, device_)) {
  TensorIndex index(checkpoint);
  latent_means_ = index.floats("bn.running_mean", int64_t{4} * config_.latent_channels);
  for (const float variance : index.floats("bn.running_var", std::ssize(latent_means_))) {
    check(variance >= 0, "tensor bn.running_var holds a negative value");
    latent_deviations_.push_back(std::sqrt(variance + config_.latent_eps));
  }
}

std::vector<float> Vae::unpatchified(std::span<const float> latent, LatentGrid grid) const {
  const int64_t channels = config_.latent_channels;
  std::vector<float> pixels(latent.size());
  for (int64_t token = 0; token < grid.tokens(); ++token) {
    for (int64_t c = 0; c < 4 * channels; ++c) {
      const int64_t row = token / grid.cols * 2 + c / 2 % 2;
      const int64_t col = token % grid.cols * 2 + c % 2;
      pixels[(row * 2 * grid.cols + col) * channels + c / 4] =
          latent[token * 4 * channels + c] * latent_deviations_[c] + latent_means_[c];
    }
  }
  return pixels;
}

Buffer Vae::run_trunk(std::span<const float> latent, LatentGrid grid) const {
  const VaePass trunk = vae_trunk(device_, config_, layers_, 2 * grid.rows, 2 * grid.cols);
  const std::vector<float> input = unpatchified(latent, grid);
  device_.upload(trunk.input, std::as_bytes(std::span(input)));
  for (const Op& op : trunk.ops) device_.run(op);
  // Only the output outlives the pass.
  const auto holder =
      std::ranges::find(trunk.memory, trunk.output.memory,
                        [](const Buffer& buffer) { return buffer.tensor().memory; });
  device_.synchronize();
  return {std::make_shared<Buffer>(*holder), trunk.output};
}

Picture Vae::decode(std::span<const float> latent, LatentGrid grid) const {
  check_grid(grid);
  check_values("the latent", latent, grid.tokens() * 4 * config_.latent_channels);
  const int zoom = config_.zoom();
  const int height = 2 * grid.rows;
  const int width = 2 * grid.cols;
  const int reach = reach_of_levels(config_);
  const int side = std::max(tile_ / zoom, 2 * reach + 1);
  const Cuts down(height, longest_side(height, width, side), reach);
  const Cuts across(width, longest_side(width, height, side), reach);

  const Buffer whole = run_trunk(latent, grid);
  const VaePass levels = vae_levels(device_, config_, layers_, down.window(), across.window());
  const Buffer picks = device_.allocate(DType::I32, 1, levels.input.rows);
  const auto run_levels = [&](const std::vector<int>& rows, const std::vector<int>& cols,
                              bool measure) {
    std::vector<int32_t> pixels;
    for (const int row : rows) {
      for (const int col : cols) pixels.push_back(row * width + col);
    }
    device_.upload(picks, std::as_bytes(std::span(pixels)));
    device_.run(GatherRows{whole, picks, levels.input});
    for (const Op& op : levels.ops) {
      if (measure || !std::holds_alternative<GroupNormFactors>(op)) device_.run(op);
    }
  };

  const bool tiled = down.count() * across.count() > 1;
  if (tiled) run_levels(down.samples(), across.samples(), true);
  Picture picture = {{width * zoom, height * zoom}};
  picture.rgb.resize(int64_t{3} * picture.width * picture.height);
  for (int i = 0; i < down.count(); ++i) {
    for (int j = 0; j < across.count(); ++j) {
      run_levels(down.places(down[i]), across.places(across[j]), !tiled);
      const std::vector<float> pixels = to_host(device_, levels.output);
      check_values("the decoded picture", pixels, std::ssize(pixels));
      paste(pixels, int64_t{across.window()} * zoom, down[i], across[j], zoom, picture);
    }
  }
  return picture;
}

}  // namespace packdot::flux
