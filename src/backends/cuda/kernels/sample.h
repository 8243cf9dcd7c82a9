#pragma once

#include "backends/cuda/kernels/kernel.h"

namespace packdot::cuda {

/// A block, or a cluster, takes a row.
struct SampleArgs {
  static constexpr int kThreads = 1024;

  Rows x;
  int cols;
  Rows settings;
  Rows biases;
  int64_t bias_count;
  Rows masks;
  int64_t mask_count;
  float* changed;  ///< for the logits of the rows that have biases or a mask
  int64_t changed_stride;
  int32_t* tokens;
  Rows logprobs;
  Rows alternatives;
  int most_alternatives;
};

Kernel<SampleArgs> sample_kernel();

}  // namespace packdot::cuda
