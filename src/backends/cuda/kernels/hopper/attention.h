// Hopper's two attention kernels, both for heads of 64 or 128: flash for many queries, and step for
// a decode step with all that leads up to it.
#pragma once

#include <cuda.h>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/hopper/resources.h"
#include "backends/cuda/kernels/rope.h"

namespace packdot::cuda {

struct FlashPlan {
  static constexpr int kQueries = 128;
  static constexpr int kKeys = 128;    ///< in a stage
  static constexpr int kBoxKeys = 64;  ///< in one copy, which must lie in one page
  static constexpr int kThreads = 3 * kWarpgroup;

  /// With compressed pages, the room of the last stage holds them while they are decoded.
  static constexpr int stages(bool packed) { return packed ? 2 : 3; }
  static constexpr int ring_bytes(int head_size) { return 3 * 2 * kKeys * 2 * head_size; }
  static constexpr int shared_bytes(int head_size) { return ring_bytes(head_size) + 256; }
};

template <class Args>
struct FlashArgs {
  CUtensorMap keys;  ///< both are [rows / kBoxKeys, kBoxKeys, head size]
  CUtensorMap values;
  Args attention;
};

struct StepPlan {
  static constexpr int kWarps = 8;
  static constexpr int kMostQueries = 8;     ///< heads that share a KV head
  static constexpr int kKeys = 16 * kWarps;  ///< that a block takes at a time
};

/// A cluster takes one KV head of one sequence, whose token is the row of the same number.
struct StepArgs {
  RopeArgs rope;  ///< all in F32, as is v
  Rows v;
  const int32_t* slots;
  PagePool pool;
  Rows page_table;
  int most_keys;
  int window;
  const int32_t* lengths;
  float scale;
  int splits;  ///< the blocks of a cluster, which divide the keys
  Rows y;
};

/// For AttentionArgs and PackedAttentionArgs.
template <class Args>
Kernel<FlashArgs<Args>> flash_kernel(int head_size);
Kernel<StepArgs> step_kernel(int head_size);

}  // namespace packdot::cuda
