#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/kv/page_reader.h"

namespace packdot::kv {

/// Chooses pages for one query. Its arguments have been checked, and outlive it.
class Shortlister {
 public:
  Shortlister(PageReader& reader, std::span<const float> query, Pages keys, const Shortlist& rules)
      : reader_(reader), query_(query), keys_(keys), rules_(rules) {}

  /// Computed on first use.
  const std::vector<float>& relevance();
  /// Adds to `ready` the logits that refinement computes.
  std::vector<size_t> select(ReadyLogits& ready);
  /// `head` holds the keys.
  std::vector<float> attend(const HeadPages& head);

 private:
  /// Adds to `ready` the logits of those of these pages that lack them.
  void score(std::span<const size_t> indices, ReadyLogits& ready);

  PageReader& reader_;
  std::span<const float> query_;
  Pages keys_;
  const Shortlist& rules_;
  std::vector<float> relevance_;
};

}  // namespace packdot::kv
