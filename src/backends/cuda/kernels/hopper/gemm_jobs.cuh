// The order in which a product's blocks of outputs are dealt out.
#pragma once

#include "backends/cuda/kernels/hopper/gemm.h"
#include "backends/cuda/kernels/ptx.cuh"

namespace packdot::cuda {

/// One block of outputs.
struct GemmJob {
  int first_tile;
  int first_token;
  int tokens;
  int expert = 0;
};

/// Jobs go through all rows for one band of tokens at a time, whose activations stay in L2. The
/// short jobs of the last few tokens come last, where they fill the gaps of the last wave.
struct GemmJobs {
  const GemmArgs& args;
  int tokens;  ///< of a whole job
  int tiles;
  bool paired;

  PACKDOT_DEVICE int row_blocks() const { return (args.weights.tile_count() + tiles - 1) / tiles; }
  PACKDOT_DEVICE int count() const { return (args.tokens + tokens - 1) / tokens * row_blocks(); }

  PACKDOT_DEVICE GemmJob operator[](int index) const {
    const int band = 1024 / tokens;
    const int whole = args.tokens / tokens;
    const int block = index / row_blocks();
    const int first = block < whole ? block / band * band : whole;
    const int width = block < whole ? min(whole - first, band) : 1;
    const int in_band = (index - first * row_blocks()) >> paired;
    const int token = (first + in_band % width) * tokens;
    return {((in_band / width << paired) + (paired ? index % 2 : 0)) * tiles, token,
            min(args.tokens - token, tokens)};
  }
};

}  // namespace packdot::cuda
