#pragma once

#include "backends/cuda/kernels/elementwise.h"
#include "backends/cuda/kernels/sequences.h"

namespace packdot::cuda {

struct CausalConvolutionArgs {
  RowMapArgs map;  ///< z is the residual
  Rows taps;
  int dilation;
  int history;
  Sequences sequences;  ///< only their rows
  Rows states;
  int slots;
  const int32_t* sources;
  const int32_t* targets;
  const int32_t* snapshots;  ///< these two are optional
  const int32_t* snapshot_tokens;
};

Kernel<CausalConvolutionArgs> causal_convolution_kernel();
/// Follows it. A thread takes four channels of a sequence.
Kernel<CausalConvolutionArgs> convolution_states_kernel();

}  // namespace packdot::cuda
