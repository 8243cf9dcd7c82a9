#pragma once

#include <functional>
#include <span>
#include <vector>

#include "models/flux/vae_strips.h"

namespace packdot::flux {

void check_vae_tile(int tile);

/// The encoder or the decoder, on a device. A level takes the whole picture at once if it then
/// needs no more memory than the finest does for `tile` pixels squared, and otherwise strips.
class VaeNetwork {
 public:
  VaeNetwork(const Checkpoint& checkpoint, VaeConfig config, Device device, int tile,
             VaePrecision precision);

  const VaeConfig& config() const { return config_; }
  /// Both have the channels of each pixel side by side. `latent` is the size at the coarsest level.
  std::vector<float> run(const std::vector<float>& input, PixelGrid latent) const;
  /// The same, with the output in pieces that fit a cache. Fresh memory for a whole picture of
  /// floats would take a good part of a GPU's time.
  void run(const std::vector<float>& input, PixelGrid latent,
           const std::function<void(std::span<const float>)>& take) const;

 private:
  /// The rows of the layer's level that fit the tile.
  int64_t rows_at_once(const VaeLayer& layer, PixelGrid latent) const;
  /// If `x` has no strips yet, it is `input`.
  FeatureMap run_whole(std::span<const VaeLayer> layers, const FeatureMap& x,
                       std::span<const float> input) const;

  Device device_;
  VaeConfig config_;
  int tile_;
  std::vector<VaeLayer> layers_;
  VaeWeights weights_;
};

}  // namespace packdot::flux
