#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/kv/page_cache.h"

namespace packdot::kv {

/// Bounds the pages that a launch keeps on the device beyond the cache's budget.
inline constexpr size_t kMostRunPages = 256;

using Pages = std::span<const KvPage>;
using ReadyLogits = std::map<size_t, std::vector<float>>;

int64_t tokens_of(Pages pages);

/// Runs the kernels of one call, whose arguments have been checked, over runs of like pages.
class PageCall {
 public:
  /// `trace` may be null.
  PageCall(PageCache& cache, KvTrace* trace);

  /// Keeps those that are on the device there until the call ends. Done for all its pages at the
  /// start, this stops its misses from evicting what would have been its hits.
  void hold(Pages pages, const ReadyLogits& ready = {});
  PreparedPage fetch(const KvPage& page);

  /// [queries.rows, tokens]. Page i is number first + i in `ready`.
  std::vector<float> score(QueryRows queries, Pages keys, const ReadyLogits& ready = {},
                           size_t first = 0);
  /// Adds to `sums`, [weights.rows, head_size].
  void mix(QueryRows weights, Pages values, std::span<float> sums);

  KvTrace& counts() { return counts_; }
  /// Adds the counts to the caller's trace, once the call can no longer fail.
  void report();

 private:
  /// Runs `Product` on a run of pages and `input`, and returns its [input.rows, cols] result.
  template <class Product>
  std::vector<float> launch(QueryRows input, Pages pages, int64_t cols,
                            KvTrace::Stage KvTrace::*stage);

  PageCache& cache_;
  KvTrace* trace_;
  KvTrace counts_;
  std::unordered_map<uint64_t, PreparedPage> held_;
};

}  // namespace packdot::kv
