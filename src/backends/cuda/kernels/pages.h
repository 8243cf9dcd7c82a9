// Scores and weighted sums of pages that each lie in memory of their own, in f32; and the relevance
// of pages by their bounds.
#pragma once

#include <array>

#include "backends/cuda/kernels/kernel.h"
#include "formats/kv/layout.h"

namespace packdot::cuda {

/// A block takes one page and up to kQueries rows of x.
struct PageRunArgs {
  static constexpr int kMostPages = 256;  ///< their addresses travel with the launch
  static constexpr int kQueries = 8;
  static constexpr int kThreads = 256;

  kv::PageLayout layout;
  const std::byte* basis;
  Rows x;  ///< the queries or the weights
  int queries;
  /// The scores; or for a mix F32 sums, where row p · queries + m is that of page p alone.
  Rows y;
  int64_t first_page;
  int count;
  std::array<const std::byte*, kMostPages> pages;
};

/// A thread adds up one element of the sums of a mix.
struct AddPagesArgs {
  static constexpr int kThreads = 64;

  Rows parts;
  int64_t pages;
  int64_t queries;
  int head_size;
  Rows residual;
  Rows y;
};

/// A warp takes `places` of one token and KV head.
struct RelevanceArgs {
  static constexpr int kWarps = 8;

  Rows q;
  int tokens;
  int heads_per_kv_head;
  Rows bounds;
  int64_t pages;
  int kv_heads;
  int head_size;
  Rows page_table;
  int table_places;
  const int32_t* query_starts;
  int sequences;
  const int32_t* valid;
  int places;
  Rows y;
};

Kernel<PageRunArgs> score_pages_kernel();
Kernel<PageRunArgs> mix_pages_kernel();
Kernel<AddPagesArgs> add_pages_kernel();
Kernel<RelevanceArgs> relevance_kernel();

}  // namespace packdot::cuda
