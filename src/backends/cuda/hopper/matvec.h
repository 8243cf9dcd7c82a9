// Chooses and launches Hopper's product for a few tokens.
#pragma once

#include "backends/cuda/kernels/hopper/matvec.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

bool suits_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int tokens);
/// x may also be F32, and only then have a norm.
void launch_matvec(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn,
                   const Norm& norm);

}  // namespace packdot::cuda
