#pragma once

#include "backends/cuda/kernels/elementwise.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// A thread for every four elements of y.
inline Grid quad_grid(const Tensor& y) {
  return {ceil_div(y.rows * ceil_div(y.cols, 4), kElementwiseThreads), kElementwiseThreads};
}

}  // namespace packdot::cuda
