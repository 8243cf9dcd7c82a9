// IndexScores and BlockMask.
#pragma once

#include "backends/cuda/kernels/attention.h"

namespace packdot::cuda {

/// A block takes queries and a split of their keys as in attention, with one KV head. Its *keys*
/// are those that are scored: with `pooled`, one for each block of tokens.
struct IndexScoresArgs {
  static constexpr int kWarps = 4;
  static constexpr int kQueries = 16 * kWarps;
  static constexpr int kKeys = 16 * kWarps;  ///< in a stage, of which each warp copies a run
  static constexpr int kStages = 2;

  AttentionArgs attention;  ///< with y for its results
  int pooled;
  int blocks;  ///< in y, for a head

  static constexpr int shared_bytes(int head_size) {
    return kStages * kKeys * run_pitch(head_size);
  }
};

static_assert(IndexScoresArgs::shared_bytes(kWidestTileHead) < kPortableSharedBytes);

/// A block takes a row.
struct BlockMaskArgs {
  static constexpr int kThreads = 256;

  Rows blocks;
  int listed;
  const int32_t* valid;
  int block_tokens;
  Rows y;
  int words;
};

/// For heads of 128 or 256; smaller ones are padded with zeros.
Kernel<IndexScoresArgs> index_scores_kernel(int head_size);
Kernel<BlockMaskArgs> block_mask_kernel();

}  // namespace packdot::cuda
