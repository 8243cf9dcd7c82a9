// Launches Hopper's attention for many queries.
#pragma once

#include "backends/cuda/kernels/hopper/flash.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

bool suits_flash(const Gpu& gpu, const Attention& op);
void launch_flash(Launcher& launcher, const Attention& op, int64_t blocks,
                  const AttentionArgs& attention);

}  // namespace packdot::cuda
