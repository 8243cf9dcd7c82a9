// Operands of the ops, as the kernels take them.
#pragma once

#include <bit>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/rope.h"
#include "packdot/ops.h"

namespace packdot::cuda {

/// With this many keys and queries, the kernels' 32-bit counts cannot overflow.
inline constexpr int64_t kMostCount = int64_t{1} << 30;

inline int most_keys_of(const Attention& op) {
  return static_cast<int>(std::min(op.page_table.cols * op.cache.page_tokens, kMostCount));
}

inline PagePool pool_of(const KvPages& cache) {
  const Rows keys = rows_of(cache.keys);
  const Rows values = rows_of(cache.values);
  return {.keys = keys,
          .values = values,
          .pages = cache.pages(),
          .kv_heads = cache.kv_heads,
          .head_size = static_cast<int>(cache.head_size()),
          .page_shift = std::countr_zero(static_cast<unsigned>(cache.page_tokens)),
          .aligned = keys.aligned() && values.aligned() && cache.head_size() % 8 == 0};
}

inline RopeArgs rope_args_of(const QkNormRope& op) {
  const int64_t pairs = op.frequencies.cols;
  const auto heads_of = [&](const Tensor& values, const Norm& norm) {
    return RotatedHeads{rows_of(values), static_cast<int>(values.cols / (2 * pairs)),
                        rows_of(norm.weight), norm.eps};
  };
  return {.q = heads_of(op.q, op.q_norm),
          .k = heads_of(op.k, op.k_norm),
          .tokens = op.q.rows,
          .pairs = static_cast<int>(pairs),
          .positions = op.positions.row<int32_t>(0),
          .frequencies = op.frequencies.row<float>(0),
          .magnitude = op.magnitude,
          .adjacent = op.pairing == RopePairing::Adjacent};
}

}  // namespace packdot::cuda
