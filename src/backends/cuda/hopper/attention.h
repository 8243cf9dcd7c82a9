// Launches Hopper's attention kernels. Each takes only what it suits.
#pragma once

#include "backends/cuda/kernels/hopper/attention.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

bool suits_flash(const Gpu& gpu, const Attention& op);
void launch_flash(Launcher& launcher, const Attention& op, int64_t blocks,
                  const AttentionArgs& attention);

bool suits_step(const Gpu& gpu, const Attention& op);
void launch_step(Launcher& launcher, const Attention& op, const DecodeStep& step);

}  // namespace packdot::cuda
