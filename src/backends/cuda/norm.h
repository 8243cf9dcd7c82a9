#pragma once

#include "backends/cuda/kernels/norm.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// Activations as a product reads them.
struct Prepared {
  Operand operand;
  Rows x;
  const float* scales;
};

void launch_norm(Launcher& launcher, const NormArgs& args);

/// Takes `args` as far as their operand, and puts the result in the workspace unless x will do or
/// it is `there` already.
Prepared prepare_tokens(Launcher& launcher, NormArgs args, bool there = false);

}  // namespace packdot::cuda
