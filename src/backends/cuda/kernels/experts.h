// The kernels around a grouped product, and the product for a few tokens. A *pair* is a token and
// one of its experts.
#pragma once

#include "backends/cuda/kernels/linear.h"
#include "backends/cuda/kernels/route.h"

namespace packdot::cuda {

/// A counting sort of the pairs by expert, which copies each pair's token to its *slot*.
struct ScatterArgs {
  static constexpr int kThreads = 1024;  ///< at least one for each expert, and for a block's pairs

  Choices choices;
  int tokens;
  int block_tokens;
  Rows x;  ///< aligned
  int row_bytes;
  const float* scales;  ///< optional
  int slot_step;        ///< an expert's first slot is a multiple of this

  // Written:
  Rows sorted;
  float* sorted_scales;
  int32_t* slots;  ///< of each pair, or -1
  ExpertRuns runs;
};

/// y = residual + the sum of a token's slots, weighted by their shares.
struct CombineArgs {
  static constexpr int kThreads = 128;

  Choices choices;
  const int32_t* slots;
  Rows outputs;  ///< aligned, and readable to a multiple of 4 columns
  int cols;
  Rows residual;
  Rows y;

  /// A thread takes four columns.
  constexpr int token_blocks() const { return (cols + 4 * kThreads - 1) / (4 * kThreads); }
};

Kernel<ScatterArgs> scatter_kernel();
Kernel<CombineArgs> combine_kernel();

/// A warp's share of shared memory is a ring of stages, each with a *part*: some columns of a tile,
/// and the same of a token.
struct ExpertMatvecPlan {
  static constexpr int kMostWarps = 24;
  static constexpr int kStages = 2;
  static constexpr int kHeaderBytes = 2048;

  StagedTile tile;

  constexpr explicit ExpertMatvecPlan(const Scheme& scheme)
      : tile(scheme, std::min(2048 / scheme.bits / kSlab * kSlab, kSuperGroup)) {}

  constexpr int stage_bytes() const { return tile.bytes() + 2 * tile.cols; }
};

struct ExpertMatvecArgs {
  TiledMatrix weights;
  Choices choices;
  Router router;  ///< if it has logits, they stand for the choices, which the last product writes
  /// Whether it is the last product. That has a row of x for each pair, and sums a token's pairs by
  /// their shares. The first has a row of x for each token, and one of y for each pair.
  bool sums;
  Rows x;               ///< as in MatmulArgs
  const float* scales;  ///< of the rows of x; optional
  int block_tiles;
  int tile_warps;
  int stages;
  /// The next product's weights, which are fetched to L2 meanwhile; optional.
  const std::byte* ahead;
  int64_t ahead_bytes;  ///< of an expert
  Epilogue epilogue;
};

}  // namespace packdot::cuda
