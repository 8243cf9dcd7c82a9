// Hopper's attention for many queries.
#pragma once

#include <cuda.h>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/hopper/resources.h"

namespace packdot::cuda {

/// Shared memory has the ring, then any queries, then the compressed pages that are
/// being decoded, then a header.
struct FlashPlan {
  static constexpr int kQueries = 128;
  static constexpr int kWarps = kQueries / 16;  ///< that take them
  static constexpr int kBoxKeys = 64;           ///< in one copy, which must lie in one page
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kHeaderBytes = 320;

  int head_size;  ///< 64, 128 or 256, or with exact pages 512 or 576
  bool packed = false;
  bool persistent = false;

  /// The sums of such heads fill the registers, which leaves none for the queries, and fewer for
  /// the scores.
  constexpr bool wide() const { return head_size > 128; }
  /// Not even the sums of such heads fit. Each block computes all the scores, and a slice of the
  /// outputs' columns.
  constexpr int slices() const { return (head_size + 255) / 256; }
  constexpr int value_cols() const { return head_size / slices(); }
  /// The queries' columns that lie in shared memory. The rest stay in registers.
  constexpr int shared_query_cols() const { return wide() ? std::min(head_size, 512) : 0; }
  /// In a stage.
  constexpr int keys() const { return wide() ? kBoxKeys : 2 * kBoxKeys; }
  constexpr int stages() const { return slices() > 1 ? 1 : packed || wide() ? 2 : 3; }
  constexpr int queries_at() const { return stages() * keys() * 2 * (head_size + value_cols()); }
  constexpr int staged_at() const {
    return queries_at() + kQueries * 2 * (persistent ? head_size : shared_query_cols());
  }
  /// For each box of keys and of values. A larger page is decoded from global memory.
  constexpr int staged_bytes() const {
    return !packed ? 0 : wide() ? 17 * 1024 : kBoxKeys * 2 * head_size;
  }
  constexpr int header_at() const { return staged_at() + 2 * keys() / kBoxKeys * staged_bytes(); }
  constexpr int shared_bytes() const { return header_at() + kHeaderBytes; }
};

/// For one sequence that is not causal, with no splits and heads of up to 128. There is a block for
/// each multiprocessor, and flash_schedule.cuh deals out the tiles.
struct PersistentAttentionArgs : AttentionArgs {
  /// In a thread's state: its sums, and then its softmax.
  static constexpr int quads(int head_size) { return head_size / 8 + 1; }

  float4* states;   ///< [blocks, warps, quads, lanes]
  uint64_t* flags;  ///< [blocks, warps], with any contents
  /// With F16 queries, one for each KV head, and a positive scale, TMA brings them as they are.
  bool copies_queries;
  CUtensorMap queries;
};

template <class Args>
struct FlashArgs {
  CUtensorMap keys;  ///< both are [rows / kBoxKeys, kBoxKeys, head size]
  CUtensorMap values;
  Args attention;
};

/// For AttentionArgs, PackedAttentionArgs and PersistentAttentionArgs.
template <class Args>
Kernel<FlashArgs<Args>> flash_kernel(int head_size);

}  // namespace packdot::cuda
