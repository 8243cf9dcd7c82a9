// Chooses and launches Hopper's products. Each takes only what it suits.
#pragma once

#include "backends/cuda/kernels/hopper/linear.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

bool suits_matvec(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int tokens);
/// x may also be F32, and only then have a norm.
void launch_matvec(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn,
                   const Norm& norm);

bool suits_gemm(const Gpu& gpu, SchemeId id, const TiledMatrix& weights);
/// x is in gemm_operand_of(id).
void launch_gemm(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn);

/// For a 3×3 convolution.
bool suits_windows(const Gpu& gpu, SchemeId id, const TiledMatrix& weights, int64_t pixels);
/// x is the picture, in BF16.
void launch_windows(Launcher& launcher, const MatmulArgs& product, int width);

/// The most tokens that the runs of a grouped gemm can have.
int longest_gemm_run(const TiledMatrix& weights);
/// For weights that suit gemm, and an epilogue with no bias, gate or residual.
void launch_grouped_gemm(Launcher& launcher, SchemeId id, const MatmulArgs& product, int experts,
                         Turn turn);

}  // namespace packdot::cuda
