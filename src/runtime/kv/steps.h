// Decode steps over one KV head. Their arguments have been checked.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/kv/page_call.h"

namespace packdot::kv {

/// Appends this head's rows to each array of `result`.
void attend_head(PageCall& call, QueryRows queries, const HeadPages& head, AttentionResult& result);

/// A softmax-weighted sum for each query, to which tokens are added in any order.
class RunningSoftmax {
 public:
  explicit RunningSoftmax(QueryRows queries);

  void add(PageCall& call, const HeadPages& head);
  /// Adds `tokens` tokens with one logit and one value, for the only query.
  void add_alike(int tokens, float logit, std::span<const float> value);
  /// Appends [queries, head_size] to `output`.
  void finish(std::vector<float>& output) const;

 private:
  void raise_peak(size_t query, float logit);

  QueryRows queries_;
  std::vector<float> peaks_;
  std::vector<double> totals_;  ///< of exp(logit - peak)
  std::vector<float> sums_;     ///< of the values, with the same weights
};

}  // namespace packdot::kv
