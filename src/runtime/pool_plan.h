// How many pages of each kind a PagePool has, and what they take, before any memory does.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/op.h"
#include "packdot/kv_options.h"
#include "packdot/model_spec.h"

namespace packdot {

inline constexpr int kPageTokens = 64;
inline constexpr int kBlockPages = kBlockTokens / kPageTokens;
/// With a tensor scale of 1, it holds magnitudes up to 2688.
inline constexpr IndexFormat kIndexFormat = {Fp4Format::Nvfp4, ScaleLayout::Public};
/// Kept behind a sliding window, so that a short cut does not cost the whole sequence.
inline constexpr int64_t kPagesForCuts = 1;

struct PoolShape {
  int layers = 0;
  int kv_heads = 0;
  int head_size = 0;
  int64_t pages = 0;  ///< most in one sequence
  int64_t sequences = 1;
  int64_t pass_tokens = 1;  ///< most that all sequences gain between two calls of PageList::retire
  int sliding_window = 0;   ///< as Attention::window
  int64_t budget = 0;       ///< most pages in all sequences together; 0: as many as they can hold
  bool values_are_keys = false;
  IndexSpec own_index;  ///< the model's, in place of one that KvOptions::sparse makes of the keys

  /// A head that is wider than an index vector has one for each half.
  int index_parts() const { return head_size > kIndexSize ? 2 : 1; }
  int index_heads() const { return own_index.heads > 0 ? 1 : kv_heads * index_parts(); }
  /// Arrays of exact pages for each layer.
  int sides() const { return values_are_keys ? 1 : 2; }
  /// Rows are numbered in 32 bits.
  int64_t most_pages() const { return INT32_MAX / (int64_t{kv_heads} * kPageTokens); }
};

bool is_exact(const PageFormat& keys, const PageFormat& values);
bool has_compressed_layer(const KvOptions& options, int layers);

struct PoolPlan {
  PoolPlan(const PoolShape& shape, const KvOptions& options);

  bool compresses() const { return packed_page_bytes > 0; }
  bool indexes() const { return index_page_bytes > 0; }
  size_t bytes_of(int64_t exact, int64_t packed, int64_t index) const {
    return exact * exact_page_bytes + packed * packed_page_bytes + index * index_page_bytes;
  }
  /// When the pool is full.
  size_t bytes() const { return bytes_of(exact_pages, packed_pages, index_pages); }

  bool float_index;  ///< otherwise any index is FP4
  int window_pages;
  int sink_pages;
  int64_t bounds;         ///< values that a shortlist keeps of a head's packed page
  int64_t kept_pages;     ///< the most full pages that one sequence keeps between passes
  int64_t resting_pages;  ///< of those, how many stay exact

  size_t exact_page_bytes;
  size_t packed_page_bytes = 0;
  size_t index_page_bytes = 0;
  int64_t exact_pages;
  int64_t packed_pages;
  int64_t index_pages;
};

}  // namespace packdot
