// Launches the kernel that takes all of a DecodeStep on an f16 cache.
#pragma once

#include "backends/cuda/launcher.h"

namespace packdot::cuda {

bool suits_step(const Gpu& gpu, const Attention& op);
void launch_step(Launcher& launcher, const Attention& op, const DecodeStep& step);

}  // namespace packdot::cuda
