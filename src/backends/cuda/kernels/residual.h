// The kernels that read and write a residual: after a norm, and as several streams.
#pragma once

#include "backends/cuda/kernels/elementwise.h"

namespace packdot::cuda {

struct NormWeight {
  Rows values;
  float eps;
};

/// A block keeps a row in its registers.
struct NormAddArgs {
  static constexpr int kRun = 8;  ///< neighbouring elements that a thread takes
  static constexpr int kMostThreads = 1024;

  Rows x;
  Rows z;
  NormWeight norm;
  NormWeight x_norm;
  NormWeight z_norm;
  Rows residual;
  Rows y;
  int cols;
  float scale;
};

/// `map.cols` is the width of a stream.
struct StreamsArgs {
  RowMapArgs map;
  int streams;
  Rows residual;
};

Kernel<NormAddArgs> norm_add_kernel(bool pair, bool plain);
Kernel<StreamsArgs> mix_streams_kernel();
Kernel<StreamsArgs> add_to_streams_kernel();
/// A block takes a stream of a row.
Kernel<StreamsArgs> match_streams_kernel();

}  // namespace packdot::cuda
