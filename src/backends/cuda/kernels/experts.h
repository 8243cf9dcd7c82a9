// The kernels around a grouped product, and the products for few tokens. A *pair* is a token and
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
  const int32_t* slots;  ///< null: the pairs are in their own order
  Rows outputs;          ///< aligned, and readable to a multiple of 4 columns
  int cols;
  Rows residual;
  Rows y;

  /// A thread takes four columns.
  constexpr int token_blocks() const { return (cols + 4 * kThreads - 1) / (4 * kThreads); }
};

Kernel<ScatterArgs> scatter_kernel();
Kernel<CombineArgs> combine_kernel();

/// A warp's ring, whose stages each hold a *part*: some columns of a tile.
struct StreamPlan {
  static constexpr int kStages = 2;

  StagedTile part;

  constexpr explicit StreamPlan(const Scheme& scheme)
      : part(scheme, std::min(2048 / scheme.bits / kSlab * kSlab, kSuperGroup)) {}

  constexpr int ring_bytes() const { return kStages * part.bytes(); }
  constexpr int parts(int cols) const { return (cols + part.cols - 1) / part.cols; }
  /// The padding puts the tokens in different banks.
  constexpr int token_pitch(int cols) const { return 2 * parts(cols) * part.cols + 16; }
};

/// Either product of an Experts, for the kernels that take the pairs unsorted.
struct ExpertProduct {
  TiledMatrix weights;
  Choices choices;
  /// The first product has a row of x for each token, and the last one for each pair. The first
  /// lets no kernel start before the choices are there, so the last can ask for its weights at
  /// once.
  bool last;
  Rows x;               ///< as in MatmulArgs
  const float* scales;  ///< of the rows of x; optional
  Epilogue epilogue;
  int token_pitch;  ///< in shared memory
};

/// Shared memory has a header, the tokens and the rings. The last product sums a token's pairs.
struct PairMatvecArgs {
  static constexpr int kMostWarps = 32;
  static constexpr int kHeaderBytes = 2560;

  ExpertProduct product;
  Router router;  ///< if it has logits, the first product makes the choices from them
  int splits;     ///< the warps that share a pair
  int rings_at;
  int ring_bytes;  ///< a warp with one part needs just one stage
};

/// Likewise, but both products write a row for each pair.
struct ExpertMatvecArgs {
  static constexpr int kWarps = 8;
  static constexpr int kMostTokens = 8;
  static constexpr int kMostPairs = 1016;
  static constexpr int kHeaderBytes = 2048;

  ExpertProduct product;
  int pairs;
  int most_tokens;  ///< at a time
};

static_assert(std::ranges::all_of(kSchemes, [](const Scheme& scheme) {
  return ExpertMatvecArgs::kWarps * StreamPlan(scheme).ring_bytes() < kPortableSharedBytes;
}));

/// A block takes some tiles of one head for up to eight tokens, which lie before its rings in
/// shared memory.
struct HeadMatvecArgs {
  static constexpr int kWarps = 8;
  static constexpr int kTokens = 8;

  TiledMatrix weights;
  int heads;
  int tokens;
  Rows x;               ///< as in MatmulArgs
  const float* scales;  ///< of its rows; optional
  Rows y;
  int token_pitch;

  constexpr int head_blocks() const { return (weights.tile_count() + kWarps - 1) / kWarps; }
};

}  // namespace packdot::cuda
