#pragma once

#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// For heads of over 256. No other kernel takes those, so it refuses what it lacks.
void launch_column_attention(Launcher& launcher, const Attention& op);

}  // namespace packdot::cuda
