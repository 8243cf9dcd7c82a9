// Hopper's two attention kernels: flash for many queries, and step for a decode step with all that
// leads up to it.
#pragma once

#include <cuda.h>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/hopper/resources.h"
#include "backends/cuda/kernels/rope.h"

namespace packdot::cuda {

/// Shared memory has the ring, then the queries of wide heads, then the compressed pages that are
/// being decoded, then a header.
struct FlashPlan {
  static constexpr int kQueries = 128;
  static constexpr int kBoxKeys = 64;  ///< in one copy, which must lie in one page
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kHeaderBytes = 256;

  int head_size;  ///< 64, 128 or 256, or with exact pages 512 or 576
  bool packed = false;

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
  constexpr int staged_at() const { return queries_at() + kQueries * 2 * shared_query_cols(); }
  /// For each box of keys and of values. A larger page is decoded from global memory.
  constexpr int staged_bytes() const {
    return !packed ? 0 : wide() ? 17 * 1024 : kBoxKeys * 2 * head_size;
  }
  constexpr int header_at() const { return staged_at() + 2 * keys() / kBoxKeys * staged_bytes(); }
  constexpr int shared_bytes() const { return header_at() + kHeaderBytes; }
};

template <class Args>
struct FlashArgs {
  CUtensorMap keys;  ///< both are [rows / kBoxKeys, kBoxKeys, head size]
  CUtensorMap values;
  Args attention;
};

struct StepPlan {
  static constexpr int kWarps = 8;
  static constexpr int kMostQueries = 8;  ///< heads that share a KV head
  static constexpr int kMostTokens = 8;   ///< new ones, of a sequence

  int head_size;

  /// The warps that take keys. With wide heads, the runs of all would not fit half a
  /// multiprocessor.
  constexpr int walkers() const { return head_size > 128 ? kWarps / 2 : kWarps; }
  /// That a block takes at a time.
  constexpr int keys() const { return 16 * walkers(); }
};

/// A cluster takes one KV head of one row.
struct StepArgs {
  RopeArgs rope;   ///< all in F32, as is v
  RotatedHeads v;  ///< normalised like q and k, but not turned
  const int32_t* slots;
  PagePool pool;
  Rows page_table;
  int most_keys;
  int window;
  const int32_t* lengths;
  /// Only where sequences have several rows; then there is at most one for each lane of a warp.
  const int32_t* query_starts;
  int sequences;
  float scale;
  int splits;  ///< the blocks of a cluster, which divide the keys
  Rows y;
  const float* sinks;  ///< optional
};

/// For AttentionArgs and PackedAttentionArgs.
template <class Args>
Kernel<FlashArgs<Args>> flash_kernel(int head_size);
Kernel<StepArgs> step_kernel(int head_size, bool several);

}  // namespace packdot::cuda
