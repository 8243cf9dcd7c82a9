// The online softmax of a few queries over compressed pages, beside those of softmax.h.
#pragma once

#include <algorithm>
#include <cfloat>

#include "backends/cpu/page_reader.h"
#include "backends/cpu/softmax.h"

PACKDOT_SIMD_BEGIN

struct PackedBlock {
  PageBytes keys;
  PageBytes values;
  int64_t first;  ///< the place in the sequence
  int count;
};

class PackedSoftmax {
 public:
  PackedSoftmax(const Attention& op, Workspace& workspace)
      : keys_(shape_of(op.cache, op.packed.key_format), workspace, true),
        values_(shape_of(op.cache, op.packed.value_format), workspace, true),
        page_tokens_(op.cache.page_tokens),
        queries_(take_vectors(keys_.channels(), workspace)),
        scores_(take_vectors(std::max(keys_.tokens(), values_.tokens()), workspace)),
        weighted_(take_vectors(values_.channels(), workspace)) {}

  const PageReader& keys() const { return keys_; }
  const PageReader& values() const { return values_; }

  void start(const Queries& queries) {
    count_ = queries.count;
    given_ = &queries;
    for (int q = 0; q < count_; ++q) keys_.load_query(queries.rows[q], queries.scale, queries_[q]);
    clear(weighted_, count_);
    std::fill_n(largest_, count_, -FLT_MAX);
    std::fill_n(totals_, count_, 0.0F);
  }

  void add(const PackedBlock& block) {
    clear(scores_, count_);
    keys_.score(block.keys, block.count, queries_, scores_, count_);
    for (int q = 0; q < count_; ++q) {
      given_->apply_mask(q, block.first, block.count, scores_[q]);
      const int64_t visible = std::clamp<int64_t>(given_->visible[q] - block.first, 0, block.count);
      exponentiate({scores_[q], static_cast<size_t>(page_tokens_)}, given_->hidden[q] - block.first,
                   visible, largest_[q], totals_[q],
                   {weighted_[q], static_cast<size_t>(values_.channels())});
      // A per-channel page may have padded its tokens.
      std::fill(scores_[q] + page_tokens_, scores_[q] + keys_.tokens(), 0.0F);
    }
    values_.mix(block.values, block.count, scores_, weighted_, count_);
  }

  /// Call it once for each query.
  SoftmaxState result(int q) {
    values_.restore(weighted_[q]);
    return {largest_[q], totals_[q], weighted_[q], 1};
  }

 private:
  PageReader keys_;
  PageReader values_;
  int page_tokens_;
  Vectors queries_;
  Vectors scores_;
  Vectors weighted_;
  int count_ = 0;
  const Queries* given_ = nullptr;
  float largest_[kTileRows] = {};
  float totals_[kTileRows] = {};
};

PACKDOT_SIMD_END
