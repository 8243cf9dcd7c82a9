// Chooses and launches Hopper's product on the integer tensor cores.
#pragma once

#include "backends/cuda/kernels/hopper/folded_gemm.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// For weights that fold well.
bool suits_folded_gemm(const Gpu& gpu, const MatmulArgs& product);
/// The microseconds that launch_folded_gemm should take.
double estimate_folded_gemm(const Gpu& gpu, SchemeId id, const MatmulArgs& product);
/// x is in Operand::ByteGroups.
void launch_folded_gemm(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn);

}  // namespace packdot::cuda
