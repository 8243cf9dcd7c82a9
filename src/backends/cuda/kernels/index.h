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

/// IndexBlocks, likewise.
struct IndexPool {
  IndexRows first;  ///< its first block
  int64_t code_pitch = 0;
  int64_t scale_pitch = 0;

  constexpr IndexRows operator[](int64_t block) const {
    return {{first.codes.data + block * code_pitch, first.codes.pitch},
            first.scales.after(block * scale_pitch)};
  }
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
  IndexPool y;  ///< without slots, all rows are in `first`
  const int32_t* slots;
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
