// The sequences of a ragged batch, read from indices that may hold anything.
#pragma once

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN

struct Sequence {
  int64_t start;  ///< its rows of q
  int64_t end;
  KeyRun keys;
  int64_t reach;  ///< row m sees m + reach keys, if there are that many

  int64_t visible(int64_t row) const { return std::clamp<int64_t>(row + reach, 0, keys.length); }
};

/// A padding row makes a sequence of its own, without keys. Whatever query_starts holds, the
/// result contains `row` and lies within the `rows` of q.
Sequence sequence_of(const auto& op, int64_t row, int64_t rows) {
  const int64_t s = sequence_at(op.query_starts, row);
  if (s < 0) return {row, row + 1};
  const int32_t* const starts = op.query_starts.template row<int32_t>(0);
  Sequence sequence = {std::clamp<int64_t>(starts[s], 0, row),
                       std::clamp<int64_t>(starts[s + 1], row + 1, rows), keys_of(op, s)};
  if (op.query_offsets) {
    sequence.reach = int64_t{op.query_offsets.template row<int32_t>(0)[s]} + 1 - sequence.start;
  } else {
    sequence.reach = sequence.keys.length + (op.causal ? 1 - sequence.end : 0);
  }
  return sequence;
}

PACKDOT_SIMD_END
