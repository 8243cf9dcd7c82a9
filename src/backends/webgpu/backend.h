#pragma once

#include "ops/backend.h"

namespace packdot {

extern const BackendFactory kWebGpuBackend;

/// Of the device "webgpu", for a model.
bool webgpu_beats_cpu();

}  // namespace packdot
