// Chooses and launches the product for a few tokens.
#pragma once

#include "backends/cuda/kernels/range_matvec.h"
#include "backends/cuda/launcher.h"
#include "ops/backend.h"

namespace packdot::cuda {

bool suits_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int tokens);
/// x may also be F32, and only then have a norm. `next` are the weights that follow, if known.
void launch_matvec(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn,
                   const Norm& norm, const MatrixSegment* next);

}  // namespace packdot::cuda
