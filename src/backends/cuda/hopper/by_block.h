#pragma once

#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// Whether an op lists blocks of 128 keys, and enough of its lists name each to pay for sorting.
bool suits_by_block(const Gpu& gpu, const Attention& op);
void launch_by_block(Launcher& launcher, const Attention& op);

}  // namespace packdot::cuda
