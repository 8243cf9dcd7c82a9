#pragma once

#include "backends/cuda/kernels/attention.h"

namespace packdot::cuda {

inline constexpr int kRopeWarps = 8;

struct RotatedHeads {
  Rows values;
  int heads;
  Rows norm_weight;
  float eps;
};

struct RopeArgs {
  RotatedHeads q;
  RotatedHeads k;
  int64_t tokens;
  int pairs;
  const int32_t* positions;
  const float* frequencies;
  float magnitude;
  bool adjacent;
};

struct RopeKernelArgs {
  static constexpr int kLeastLanePairs = 4;

  RopeArgs rope;
  RotatedHeads v;  ///< with these three, the keys go to the pool, and so do the values
  const int32_t* slots;
  PagePool pool;
  int axis_pairs;
  int64_t axis_stride;  ///< of the positions
  int head_lanes;       ///< a power of two
  int warps;            ///< that share a token's queries; as many share its keys, and its values

  constexpr int operands() const { return v.heads > 0 ? 3 : 2; }
};

/// `lane_pairs` is 4, 8 or 16.
Kernel<RopeKernelArgs> rope_kernel(bool adjacent, int lane_pairs);

}  // namespace packdot::cuda
