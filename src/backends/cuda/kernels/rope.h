#pragma once

#include "backends/cuda/kernels/kernel.h"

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

/// `warps` share the heads of each token.
struct RopeKernelArgs {
  RopeArgs rope;
  int warps;
};

Kernel<RopeKernelArgs> rope_kernel(int pairs);

}  // namespace packdot::cuda
