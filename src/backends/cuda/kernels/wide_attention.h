// What WideAttention needs beside its two products.
#pragma once

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

/// Lays activations out as the 16-bit weights of a product. A thread writes 16 bytes.
struct TileArgs {
  static constexpr int kThreads = 256;

  Rows x;
  bool transposed;
  DType type;
  TiledMatrix matrix;
  std::byte* tiles;
};

/// A block turns one query's scores into weights, of which the largest is 1.
struct WeighArgs {
  static constexpr int kRun = 8;
  static constexpr int kMostThreads = 1024;

  Rows scores;  ///< aligned, with room for whole runs, as are the weights
  int keys;
  float scale;
  Rows weights;
  float* inverse_totals;
};

Kernel<TileArgs> tile_kernel();
Kernel<WeighArgs> weigh_kernel();

}  // namespace packdot::cuda
