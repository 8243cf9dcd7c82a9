// Chooses and launches Hopper's product for a few tokens.
#pragma once

#include "backends/cuda/kernels/hopper/matvec.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

bool suits_hopper_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int tokens);
/// It chooses the stages.
void launch_hopper_matvec(Launcher& launcher, SchemeId id, MatvecArgs args);

}  // namespace packdot::cuda
