#pragma once

#include "backends/webgpu/recorder.h"
#include "core/check.h"

namespace packdot::webgpu {

/// Gives a kernel what shaders/sequences.wgsl needs for a run of an Attention or a BlockScores.
/// Returns the number of tiles.
template <class Op>
int64_t bind_sequences(Kernel& kernel, const Op& op, const Run& run, int64_t tile_tokens,
                       int64_t page_tokens) {
  const int64_t sequences = op.query_starts.cols - 1;
  const int64_t tiles = tile_tokens == 1 ? run.count : run.count / tile_tokens + sequences + 1;
  kernel.reads("query_starts", op.query_starts)
      .reads("query_offsets", op.query_offsets)
      .reads("key_starts", op.ragged.key_starts)
      .reads("page_starts", op.ragged.page_starts)
      .define("TOKENS", tile_tokens)
      .define("PAGE_TOKENS", page_tokens)
      .pass("causal", op.causal)
      .pass("first_row", run.first)
      .pass("rows", run.count)
      .pass("tiles", tiles);
  return tiles;
}

/// The most keys that a sequence can have. Kernels count them in 32 bits, with room to spare.
inline int64_t key_capacity(const Tensor& table, int64_t page_tokens) {
  constexpr int64_t kMostKeys = int64_t{1} << 30;
  check(table.cols * page_tokens <= kMostKeys, "WebGPU takes page tables of up to {} keys, not {}",
        kMostKeys, table.cols * page_tokens);
  return table.cols * page_tokens;
}

}  // namespace packdot::webgpu
