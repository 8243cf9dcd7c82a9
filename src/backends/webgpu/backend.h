#pragma once

#include "ops/backend.h"

namespace packdot {

extern const BackendFactory kWebGpuBackend;

}  // namespace packdot
