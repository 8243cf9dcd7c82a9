#pragma once

#include <cstddef>
#include <vector>

#include "packdot/checkpoint.h"
#include "packdot/device.h"
#include "packdot/model_spec.h"

namespace packdot {

/// Gives each of Device::members a run of a language model's layers, whose bytes are in proportion
/// to its free memory. The first also has all that lies outside them, and any MTP head.
class LayerSplit {
 public:
  LayerSplit(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device);

  /// -1 stands for what is outside the layers.
  size_t member_of(int layer) const { return layer < 0 ? 0 : members_[layer]; }
  /// At least the share of the cache that it holds.
  double cache_share(size_t member) const { return cache_shares_[member]; }

 private:
  std::vector<size_t> members_;
  std::vector<double> cache_shares_;
};

}  // namespace packdot
