#pragma once

#include "models/decoder.h"
#include "models/draft/sources.h"
#include "support/devices.h"

namespace packdot {

/// The same GPU, with room for the cache and a pass, and for about that share of the weights.
inline Device with_room_for(double share, const Device& gpu, const Checkpoint& checkpoint,
                            const ModelOptions& requested = {}) {
  const ModelSpec spec = spec_for_drafts(checkpoint, requested.draft);
  const ModelOptions options = completed_options(requested, spec, gpu);
  double weights = 0;
  for (const CheckpointTensor& tensor : checkpoint.tensors)
    weights += static_cast<double>(tensor.nbytes);
  return Device::open(gpu.info().name, {.gpu_memory = pass_bytes(spec, options) +
                                                      CachePlan(spec, options, gpu).bytes() +
                                                      static_cast<uint64_t>(share * weights)});
}

inline std::vector<DeviceInfo> list_gpus() {
  std::vector<DeviceInfo> devices = list_devices();
  std::erase_if(devices, [](const DeviceInfo& info) {
    return !info.name.starts_with("cuda") && !info.name.starts_with("webgpu");
  });
  return devices;
}

}  // namespace packdot
