// A decode step's attention, with all that leads up to it.
#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/rope.h"

namespace packdot::cuda {

struct StepPlan {
  static constexpr int kWarps = 8;
  static constexpr int kMostQueries = 8;  ///< heads that share a KV head
  static constexpr int kMostTokens = 8;   ///< new ones, of a sequence
  static constexpr int kMostSplits = 8;

  int head_size;

  /// The warps that take keys. With wide heads, the runs of all would not fit half a
  /// multiprocessor.
  constexpr int walkers() const { return head_size > 128 ? kWarps / 2 : kWarps; }
  /// That a block takes at a time.
  constexpr int keys() const { return 16 * walkers(); }
  /// In floats.
  constexpr int state_pitch() const { return head_size + 4; }
};

enum class StepKind : uint8_t {
  Plain,
  Several,  ///< a sequence may have several new tokens
  Compact,  ///< on pages of compact_pages.cuh too, with heads of up to 128 and no window
};

struct CompactPool {
  static constexpr int kMostRounds = kWarp;

  Rows keys;
  Rows values;
  int pages;
  Rows table;
  int exact_pages;
};

/// `splits` blocks take one KV head of one row, and divide its keys.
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
  int splits;
  Rows y;
  const float* sinks;  ///< optional
  CompactPool packed;
  // Without clusters, for each row and head:
  float* states;      ///< of each split
  uint64_t* tickets;  ///< with any contents
};

Kernel<StepArgs> step_kernel(int head_size, StepKind kind);
/// The splits are a cluster.
Kernel<StepArgs> hopper_step_kernel(int head_size, StepKind kind);

}  // namespace packdot::cuda
