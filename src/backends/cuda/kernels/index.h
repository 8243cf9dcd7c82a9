// Writing index vectors and their scales.
#pragma once

#include "backends/cuda/kernels/kernel.h"
#include "formats/scale_grid.h"

namespace packdot::cuda {

inline constexpr int kIndexThreads = 128;

/// IndexVectors, as kernels take them.
struct IndexRows {
  Rows codes;
  ScaleGrid scales;
};

/// A warp makes one vector.
struct QuantizeArgs {
  Rows x;
  int64_t tokens;
  int64_t rows;  ///< with the padding of preordered scales
  int heads;
  int head_size;
  int summed = 1;
  int parts = 1;
  float tensor_scale;
  IndexRows y;
  const int32_t* slots;  ///< null unless y is a pool
  int64_t pool_slots;
};

/// A thread copies one quad.
struct ReorderArgs {
  ScaleGrid from;
  ScaleGrid to;
  int64_t tokens;
  int64_t rows;  ///< with the padding of `to`
  int heads;
};

Kernel<QuantizeArgs> quantize_kernel(Fp4Format format);
Kernel<ReorderArgs> reorder_kernel();

}  // namespace packdot::cuda
