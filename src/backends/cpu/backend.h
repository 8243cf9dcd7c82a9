#pragma once

#include "ops/backend.h"

namespace packdot {

/// SIMD kernels on all cores. Each instruction set is a device: "cpu:avx2", "cpu:portable".
extern const BackendFactory kCpuBackend;

}  // namespace packdot
