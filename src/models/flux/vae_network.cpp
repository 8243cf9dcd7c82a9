#include "models/flux/vae_network.h"

#include <algorithm>

#include "core/check.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

constexpr int kSmallestTile = 256;
constexpr int kLargestTile = 4096;
/// Strips get this part of the tile's memory, since the whole FeatureMap lies beside them.
constexpr int64_t kStripsInTile = 4;
/// Fewer would be mostly halo.
constexpr int64_t kFewestStripRows = 16;
constexpr int64_t kPieceValues = 1 << 18;

}  // namespace

void check_vae_tile(int tile) {
  check(tile >= kSmallestTile && tile <= kLargestTile,
        "the VAE's tile must be {} to {} pixels, not {}", kSmallestTile, kLargestTile, tile);
}

VaeNetwork::VaeNetwork(const Checkpoint& checkpoint, VaeConfig config, Device device, int tile,
                       VaePrecision precision)
    : device_(std::move(device)),
      config_(std::move(config)),
      tile_(tile),
      layers_(vae_layers(config_)),
      weights_(checkpoint, config_, device_, precision) {}

int64_t VaeNetwork::rows_at_once(const VaeLayer& layer, PixelGrid latent) const {
  if (layer.level == 0) return latent.height;  // the attention needs them all
  return int64_t{tile_} * tile_ * config_.widths.back() /
         (config_.widths[layer.level] * (latent.width << layer.level));
}

FeatureMap VaeNetwork::run_whole(std::span<const VaeLayer> layers, const FeatureMap& x,
                                 std::span<const float> input) const {
  const bool on_host = x.strips.empty();
  const VaePass pass = vae_pass(device_, weights_, layers, x.grid, on_host ? DType::F32 : x.type());
  on_host ? device_.upload(pass.input, std::as_bytes(input)) : x.copy_rows(device_, 0, pass.input);
  for (const Op& op : pass.ops) device_.run(op);
  device_.synchronize();  // only the output outlives the pass
  return {pass.output_grid, {{0, pass.output_grid.height, pass.output}}};
}

std::vector<float> VaeNetwork::run(const std::vector<float>& input, PixelGrid latent) const {
  std::vector<float> output;
  run(input, latent, [&](std::span<const float> values) {
    output.insert(output.end(), values.begin(), values.end());
  });
  return output;
}

void VaeNetwork::run(const std::vector<float>& input, PixelGrid latent,
                     const std::function<void(std::span<const float>)>& take) const {
  const int first_level = layers_.front().level;
  const PixelGrid grid = {latent.height << first_level, latent.width << first_level};
  FeatureMap x = {grid};
  const auto fits = [&](const VaeLayer& layer) {
    return rows_at_once(layer, latent) >= latent.height << layer.level;
  };
  for (auto next = layers_.begin(); next != layers_.end();) {
    const auto first = next;
    if (fits(*first)) {
      next = std::find_if_not(first, layers_.end(), fits);
      x = run_whole({first, next}, x, input);
      continue;
    }
    if (x.strips.empty())
      x.strips.push_back({0, grid.height, to_device(device_, input, grid.pixels())});
    // An upsampled map is wider than what the next layer makes of it, so it is never kept.
    const int zoom = first->kind == VaeLayer::Kind::Upsample ? 2 : 1;
    next += zoom;
    const int64_t rows = std::max(rows_at_once(*first, latent) / kStripsInTile, kFewestStripRows);
    x = run_in_strips(device_, weights_, {first, next}, std::move(x), rows / (2 * zoom) * 2);
  }

  const int64_t channels = layers_.back().outputs, most = kPieceValues / channels;
  std::vector<float> piece;
  for (const auto& strip : x.strips) {
    const Tensor& pixels = strip.pixels;
    for (int64_t first = 0; first < pixels.rows; first += most) {
      const int64_t count = std::min(most, pixels.rows - first);
      piece.resize(count * channels);
      device_.download(pixels.slice_rows(first, count), std::as_writable_bytes(std::span(piece)));
      take(piece);
    }
  }
}

}  // namespace packdot::flux
