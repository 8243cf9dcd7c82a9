// Attention for heads of over 256, whose sums no single warp can hold.
#pragma once

#include "backends/cuda/kernels/attention.h"

namespace packdot::cuda {

/// Shared memory has a stage of keys, one of values, and each warp's partial scores.
struct ColumnShape {
  static constexpr int kKeys = 32;  ///< in a stage, which lies in one page

  int head_size;  ///< 512 or 576; smaller heads are padded with zeros
  bool few_queries;

  constexpr int query_warps() const { return few_queries ? 1 : 4; }
  constexpr int column_warps() const { return few_queries ? 4 : 2; }
  constexpr int warps() const { return query_warps() * column_warps(); }
  constexpr int queries() const { return 16 * query_warps(); }
  /// Blocks that share a multiprocessor.
  constexpr int resident() const { return few_queries ? 2 : 1; }
  constexpr int stage_bytes() const { return kKeys * run_pitch(head_size); }
  constexpr int shared_bytes() const { return 2 * stage_bytes() + warps() * 16 * kKeys * 4; }
};

static_assert(ColumnShape{576, false}.shared_bytes() <= kPortableSharedBytes);

/// For AttentionArgs and PackedAttentionArgs.
template <class Args>
Kernel<Args> column_attention_kernel(const ColumnShape& shape);

}  // namespace packdot::cuda
