// Attention over lists of blocks, for prompts. A *pick* is one entry of one list. Token by token,
// every pick would read its block again. So the picks are sorted into *bins* by their block, which
// is then read once for all its queries, and each token's partial results are merged afterwards.
//
// Atomics decide only the order within a bin, on which no result depends.
#pragma once

#include <vector_types.h>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/hopper/resources.h"
#include "core/math.h"

namespace packdot::cuda {

struct ByBlockPlan {
  static constexpr int kKeys = kBlockTokens;
  static constexpr int kBoxKeys = kCodedPageTokens;  ///< which lie in one page
  static constexpr int kBoxes = kKeys / kBoxKeys;
  static constexpr int kTaskQueries = 1024;
  static constexpr int kSortThreads = 256;
  static constexpr int kSeenBits = 8;
  /// A partial result's row and a count of keys share a word.
  static constexpr int64_t kMostPartials = int64_t{1} << (32 - kSeenBits);

  /// On a multiprocessor.
  static constexpr int blocks_at_once(int head_size) { return head_size > 128 ? 1 : 3; }
  static constexpr int shared_bytes(int head_size) {
    return 2 * kKeys * 2 * head_size + 8 * kTaskQueries;
  }
};

/// There is one for each KV head, entry of the page table, and number of the block's pages that are
/// old for a query, which reads those compressed.
struct Bin {
  int picks;
  int keys;   ///< the most that a pick sees
  int first;  ///< in the sorted picks
};

struct PickPlace {
  int bin;  ///< -1 if the pick is skipped
  int rank;
  int seen;  ///< keys of the block
};

struct alignas(8) SortedPick {
  int pick;
  int seen;
};

/// Some picks of one bin.
struct alignas(16) BlockTask {
  int bin;
  int keys;
  int first;
  int picks;
};

/// Tasks are listed by KV head, so that the queries being read fit in L2.
struct HeadTotals {
  int picks;
  int tasks;
  int taken;  ///< of all heads, in the first
};

/// For one stretch of the op's tokens. A *row* is a head's elements in 16 bits, as the lanes hold
/// them: word i of unit 4c + t is the pair at column 32c + 8i + 2t.
struct ByBlockArgs {
  PackedAttentionArgs attention;
  BlockLists lists;
  int first_token;
  int tokens;
  int token_lists;
  int list_heads;  ///< the queries that share a list
  int ages;        ///< bins for one entry
  int head_bins;   ///< these three are for one KV head
  int head_picks;
  int head_tasks;
  DType operands;

  uint4* queries;  ///< a row for each token and head
  float* to_log2;
  uint4* partials;     ///< a row for each pick and head
  float* partial_lse;  ///< in units of log 2
  Bin* bins;
  PickPlace* places;
  SortedPick* sorted;
  BlockTask* tasks;
  HeadTotals* totals;

  constexpr int picks() const { return tokens * token_lists * lists.length; }
  constexpr int bins_in_all() const { return head_bins * attention.pool.kv_heads; }
  constexpr int row_units() const { return attention.pool.head_size / 8; }
  constexpr int query_units() const { return tokens * token_lists * list_heads * row_units(); }
};

// In the order in which they run.
Kernel<ByBlockArgs> prepare_picks_kernel(int head_size);
Kernel<ByBlockArgs> count_picks_kernel();
Kernel<ByBlockArgs> plan_picks_kernel();
Kernel<ByBlockArgs> sort_picks_kernel();
Kernel<ByBlockArgs> by_block_kernel(int head_size, DType operands);
Kernel<ByBlockArgs> merge_picks_kernel(DType operands);

}  // namespace packdot::cuda
