#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/sizes.h"
#include "packdot/device.h"

namespace packdot {

/// What a model's weights come to, before any is read.
struct WeightsBudget {
  int64_t count = 0;
  uint64_t bytes = 0;

  /// Refuses weights that the device has no room for, naming a type in which they would fit.
  void check_room(const Device& device) const {
    check_room(device.info().name, device.free_memory());
  }
  void check_room(std::string_view holder, std::optional<uint64_t> free) const;

  /// Runs a loader's `load`. Its `nbytes` tells how far it got if that fails.
  template <class Loader>
  auto spend(Loader loader) const {
    try {
      return loader.load();
    } catch (const OutOfMemory& error) {
      fail_like(error, "the weights take {}, of which {} fit ({})", readable_size(bytes),
                readable_size(loader.nbytes()), error.what());
    }
  }
};

}  // namespace packdot
