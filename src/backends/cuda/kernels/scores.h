// BlockScores. A *tile* is a few neighbouring tokens of one sequence, a *stack* is a few of the
// query heads of one key head, and a *round* is a block of keys for each warp.
//
// Lengths are known only on the device. So a first kernel lists the tiles with their costs, and the
// second, whose blocks all run at once, cuts that list into equal parts.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/index.h"
#include "backends/cuda/kernels/sequences.h"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

struct ScoreShape {
  static constexpr int kWarps = 4;
  static constexpr int kCodeBytes = kBlockTokens * kIndexBytes;
  static constexpr int kScaleBytes = kBlockTokens * scales_per_vector(Fp4Format::Nvfp4);

  int queries;         ///< of a tile and a stack
  bool hopper;         ///< they lie in shared memory for wgmma, and not in each warp's registers
  int blocks;          ///< that a multiprocessor has registers for
  int part = queries;  ///< the queries in one wgmma

  constexpr int operand_bytes() const { return hopper ? queries * 2 * kIndexSize : 0; }
  /// A warp has a block of codes and two of scales. A query has its count of keys and its output.
  constexpr int shared_bytes() const {
    return operand_bytes() + kWarps * (kCodeBytes + 2 * kScaleBytes) + queries * 12;
  }
};

inline constexpr std::array<ScoreShape, 7> kScoreShapes = {{
    {.queries = 8, .hopper = false, .blocks = 4},
    {.queries = 32, .hopper = false, .blocks = 3},
    {.queries = 64, .hopper = false, .blocks = 2},
    {.queries = 32, .hopper = true, .blocks = 4},
    {.queries = 64, .hopper = true, .blocks = 4},
    {.queries = 128, .hopper = true, .blocks = 3},
    {.queries = 256, .hopper = true, .blocks = 2, .part = 64},
}};

static_assert(std::ranges::all_of(kScoreShapes, [](const ScoreShape& shape) {
  return shape.hopper || shape.shared_bytes() <= kPortableSharedBytes;
}));

struct ScoreTile {
  int64_t cost_before;  ///< of one stack
  int first_token;
  int tokens;
  int first_entry;
  int blocks;  ///< that its last token sees

  /// For one stack, in half rounds. The odd one stands for loading the queries.
  constexpr int cost() const {
    return 2 * static_cast<int>(ceil_div(blocks, ScoreShape::kWarps)) + 1;
  }
};

struct ScoreTotals {
  int64_t cost;  ///< of one stack
  int tiles;
};

/// What the first kernel leaves for the second.
struct ScorePlan {
  static constexpr int kThreads = 1024;

  ScoreTotals* totals;
  ScoreTile* tiles;  ///< only those that see a key
  int* seen;         ///< the keys of each token
};

/// y in pieces of one head, 32 blocks and 32 tokens.
struct ScorePieces {
  unsigned across;
  unsigned down;  ///< for each head
  unsigned all;
};

struct ScoreArgs {
  IndexRows q;
  bool fp8_queries;
  IndexPool keys;
  int key_heads;
  int sharing;  ///< query heads for each of those
  unsigned pool_pages;
  Sequences sequences;
  const int32_t* pages;
  int blocks;  ///< in y, for each head
  int tile_tokens;
  int stack_heads;
  int stacks;  ///< of all key heads
  ScorePieces pieces;
  ScorePlan plan;
  Rows y;
  int32_t* valid;  ///< optional
};

Kernel<ScoreArgs> plan_scores_kernel();
/// Each takes the shapes of its kind.
Kernel<ScoreArgs> scores_kernel(Fp4Format format, size_t shape);
Kernel<ScoreArgs> hopper_scores_kernel(Fp4Format format, size_t shape);

}  // namespace packdot::cuda
