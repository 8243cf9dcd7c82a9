#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/kv/page_call.h"

namespace packdot::kv {

/// Chooses pages for one query. Its arguments have been checked, and outlive it.
class Shortlister {
 public:
  Shortlister(PageCall& call, std::span<const float> query, Pages keys, const ShortlistRules& rules)
      : call_(call), query_(query), keys_(keys), rules_(rules) {}

  /// Computed on first use.
  const std::vector<float>& relevance();
  /// Adds to `ready` the logits that refinement computes.
  std::vector<size_t> select(ReadyLogits& ready);
  /// `head` holds the keys.
  std::vector<float> attend(const HeadPages& head);

 private:
  /// Adds to `ready` the logits of those of these pages that lack them.
  void score(std::span<const size_t> indices, ReadyLogits& ready);

  PageCall& call_;
  std::span<const float> query_;
  Pages keys_;
  const ShortlistRules& rules_;
  std::vector<float> relevance_;
};

}  // namespace packdot::kv
