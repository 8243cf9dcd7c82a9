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

}  // namespace

void check_vae_tile(int tile) {
  check(tile >= kSmallestTile && tile <= kLargestTile,
        "the VAE's tile must be {} to {} pixels, not {}", kSmallestTile, kLargestTile, tile);
}

VaeNetwork::VaeNetwork(const Checkpoint& checkpoint, VaeConfig config, Device device, int tile)
    : device_(std::move(device)),
      config_(std::move(config)),
      tile_(tile),
      layers_(vae_layers(config_)),
      weights_(checkpoint, config_, device_) {}

int64_t VaeNetwork::rows_at_once(const VaeLayer& layer, PixelGrid latent) const {
  if (layer.level == 0) return latent.height;  // the attention needs them all
  return int64_t{tile_} * tile_ * config_.widths.back() /
         (config_.widths[layer.level] * (latent.width << layer.level));
}

FeatureMap VaeNetwork::run_whole(std::span<const VaeLayer> layers, FeatureMap x) const {
  const VaePass pass = vae_pass(device_, weights_, layers, x.grid, x.type());
  x.copy_rows(device_, 0, pass.input);
  for (const Op& op : pass.ops) device_.run(op);
  device_.synchronize();  // only the output outlives the pass
  return {pass.output_grid, {{0, pass.output_grid.height, pass.output}}};
}

std::vector<float> VaeNetwork::run(const std::vector<float>& input, PixelGrid latent) const {
  const int first_level = layers_.front().level;
  const PixelGrid grid = {latent.height << first_level, latent.width << first_level};
  FeatureMap x = {grid, {{0, grid.height, to_device(device_, input, grid.pixels())}}};
  const auto fits = [&](const VaeLayer& layer) {
    return rows_at_once(layer, latent) >= latent.height << layer.level;
  };
  for (auto next = layers_.begin(); next != layers_.end();) {
    const auto first = next;
    if (fits(*first)) {
      next = std::find_if_not(first, layers_.end(), fits);
      x = run_whole({first, next}, std::move(x));
      continue;
    }
    // An upsampled map is wider than what the next layer makes of it, so it is never kept.
    const int zoom = first->kind == VaeLayer::Kind::Upsample ? 2 : 1;
    next += zoom;
    const int64_t rows = std::max(rows_at_once(*first, latent) / kStripsInTile, kFewestStripRows);
    x = run_in_strips(device_, weights_, {first, next}, std::move(x), rows / (2 * zoom) * 2);
  }

  const int64_t row_values = x.grid.width * layers_.back().outputs;
  std::vector<float> output(x.grid.height * row_values);
  for (const auto& [first, end, pixels] : x.strips) {
    device_.download(pixels, std::as_writable_bytes(std::span(output).subspan(
                                 first * row_values, (end - first) * row_values)));
  }
  return output;
}

}  // namespace packdot::flux
