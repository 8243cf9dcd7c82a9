#pragma once

#include "backends/cuda/kernels/kernel.h"
#include "packdot/ops.h"

namespace packdot::cuda {

inline constexpr int kElementwiseThreads = 256;

/// For the ops in which a thread writes four elements of y.
struct RowMapArgs {
  Rows x;
  Rows y;
  int64_t rows;
  int64_t cols;
  const int32_t* indices;
  int64_t x_rows;
  float a;
  Rows z;  ///< also a gate, or the up values
  float b;
  Activation activation;
};

struct GatherColsArgs {
  RowMapArgs map;
  int64_t x_cols;
  Rows columns;
  int64_t order_count;
  Rows orders;
  int64_t each;  ///< orders for a row of x
};

Kernel<GatherColsArgs> gather_cols_kernel();
Kernel<RowMapArgs> swiglu_kernel();
Kernel<RowMapArgs> soft_cap_kernel();
Kernel<RowMapArgs> sigmoid_gate_kernel();
Kernel<RowMapArgs> gather_kernel();
Kernel<RowMapArgs> weighted_sum_kernel();

}  // namespace packdot::cuda
