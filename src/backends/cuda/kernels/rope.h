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

/// A warp takes one head of one token.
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

Kernel<RopeArgs> rope_kernel();

}  // namespace packdot::cuda
