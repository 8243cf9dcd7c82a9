#pragma once

#include <algorithm>

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

inline constexpr int kElementwiseThreads = 256;

/// RMSNorm, and the matmul's prologue. A block takes one vector of `length` elements.
struct NormArgs {
  Rows x;
  Rows y;
  int64_t length;
  int64_t padded_length;  ///< y is zero from `length` to here
  int64_t vectors_per_row;
  Rows weight;  ///< absent: no norm
  float eps;
  /// If not null, each vector is divided by a scale as `operand` needs, which is stored here.
  float* scales;
  Operand operand;

  /// Neighbouring elements that a thread takes at a time. Most vectors then stay in registers.
  static constexpr int kRun = 16;
  static constexpr int kMostThreads = 768;

  int threads() const {
    constexpr int kWarpRun = kWarp * kRun;
    return static_cast<int>(
        std::min<int64_t>((length + kWarpRun - 1) / kWarpRun * kWarp, kMostThreads));
  }
};

/// SwiGLU and GatherRows. A thread writes four elements of y.
struct RowMapArgs {
  Rows x;
  Rows y;
  int64_t rows;
  int64_t cols;
  const int32_t* indices;
  int64_t x_rows;
};

Kernel<NormArgs> norm_kernel();
Kernel<RowMapArgs> swiglu_kernel();
Kernel<RowMapArgs> gather_kernel();

}  // namespace packdot::cuda
