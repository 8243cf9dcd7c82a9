#pragma once

#include <optional>
#include <string>

#include "core/check.h"
#include "packdot/device.h"

namespace packdot {

/// Returns `load` of `device.for_models()`. WebGPU lacks some ops and does not tell its free
/// memory, so only trying shows whether a model suits it. If not, `device` itself takes the model.
template <class AnyDevice, class Load>
auto load_on_best(const AnyDevice& device, Load load) {
  std::string refusal;
  try {
    if (const std::optional<Device> gpu = device.for_models()) return load(*gpu);
  } catch (const Error& error) {
    refusal = error.what();
  }
  auto loaded = load(device);
  if (!refusal.empty()) warn("using the CPU, since the model does not suit WebGPU: {}", refusal);
  return loaded;
}

}  // namespace packdot
