// Chooses and launches Hopper's product for many tokens.
#pragma once

#include "backends/cuda/kernels/hopper/gemm.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

bool suits_gemm(const Gpu& gpu, SchemeId id, const TiledMatrix& weights);
/// x is in gemm_operand_of(id).
void launch_gemm(Launcher& launcher, SchemeId id, const MatmulArgs& product, Turn turn);

/// The microseconds that launch_gemm should take.
double estimate_gemm(const Gpu& gpu, SchemeId id, const MatmulArgs& product);

// These serve folded_gemm too.
bool can_store_in_bulk(const GemmShape& shape, int splits, const MatmulArgs& product);
bool gains_by_pairs(const Gpu& gpu, const GemmShape& shape, const MatmulArgs& product);
void map_weights(GemmArgs& args, SchemeId id, const StagedTile& tile, int tiles, int experts = 0);
void map_outputs(GemmArgs& args, const GemmShape& shape);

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
