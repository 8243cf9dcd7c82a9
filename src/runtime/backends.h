#pragma once

#include <memory>
#include <string_view>

#include "ops/backend.h"

namespace packdot {

/// Takes what Device::open takes.
std::shared_ptr<Backend> open_backend(std::string_view name, const DeviceOptions& options);

/// Whether a model should try WebGPU first, where "auto" has found no CUDA.
bool prefers_webgpu();

}  // namespace packdot
