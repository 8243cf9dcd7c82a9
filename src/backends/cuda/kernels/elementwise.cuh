#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/elementwise.h"

namespace packdot::cuda {

/// Stores `compute(row, col, count)` in this thread's quad of y.
template <class Compute>
PACKDOT_DEVICE void map_quads(const RowMapArgs& args, Compute compute) {
  start_next_kernel();
  wait_for_previous_kernel();
  const int64_t quads = (args.cols + 3) / 4;
  const int64_t index = int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x;
  const int64_t row = index / quads;
  const int64_t col = index % quads * 4;
  if (row >= args.rows) return;
  store_floats(args.y, row, col, args.cols - col, compute(row, col, args.cols - col));
}

}  // namespace packdot::cuda
