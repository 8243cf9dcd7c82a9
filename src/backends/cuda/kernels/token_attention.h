// Attention for one token at a time, on exact and compressed pages, all of them or those in a list.
#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/rope.h"

namespace packdot::cuda {

/// A block takes some queries of one token and KV head, and a split of their keys.
struct TokenPlan {
  static constexpr int kQueries = 8;
  static constexpr int kRunKeys = 16;
  static constexpr int kScorePitch = kCodedPageTokens + 4;
  static constexpr int kScoreBytes = kQueries * kScorePitch * 4;

  int head_size;  ///< 64, 128 or 256; smaller heads are padded with zeros
  /// Compressed pages are read whole, by their decoders. Everything else is read as runs of f16.
  bool whole_pages;
  int key_bytes;  ///< these two are a warp's buffers
  int value_bytes;

  /// Two blocks share a multiprocessor, and the sums of the widest heads take more registers.
  static constexpr int most_warps(int head_size) { return head_size > 128 ? 6 : 8; }
  /// The queries and their scales, for each of the two pools.
  static constexpr int query_bytes(int head_size) { return 2 * kQueries * (2 * head_size + 4); }
  /// For the states that the blocks of a cluster send each other, and their barrier.
  static constexpr int inbox_bytes(int head_size) {
    return 2 * kQueries * (head_size + 4) * 4 + 16;
  }
  constexpr int warp_bytes() const { return key_bytes + value_bytes + kScoreBytes; }
};

// One warp is enough, and no page is larger than its tokens in f16.
static_assert([] {
  constexpr int kPageBytes = kCodedPageTokens * run_pitch(kWidestTileHead);
  const TokenPlan widest = {kWidestTileHead, true, kPageBytes, kPageBytes};
  return TokenPlan::query_bytes(kWidestTileHead) + widest.warp_bytes() <= kPortableSharedBytes;
}());

/// The rotation and append of a DecodeStep, all in F32.
struct StepPrologue {
  RopeArgs rope;
  RotatedHeads v;        ///< normalised like them, but not turned
  const int32_t* slots;  ///< null if there is no step
};

struct TokenArgs {
  static constexpr int kPacked = 0, kExact = 1;

  AttentionArgs attention;  ///< `tiles` counts those of one token and KV head
  TokenPlan plan;
  int tile_queries;
  std::array<PageSource, 2> sources;
  int exact_pages;
  BlockLists lists;
  bool list_per_tile;  ///< and not per KV head
  StepPrologue step;
};

Kernel<TokenArgs> token_kernel(const TokenPlan& plan, PageCodes keys, DType operands);
/// For Hopper, a step and whole pages that are not of low rank, with a warp for each query. The
/// splits are a cluster, which writes one result for a token.
Kernel<TokenArgs> token_step_kernel(int head_size);

}  // namespace packdot::cuda
