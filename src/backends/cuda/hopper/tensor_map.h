#pragma once

#include <cuda.h>

#include <array>

#include "backends/cuda/kernels/kernel.h"

namespace packdot::cuda {

/// An array of rows that the copy engine moves a box at a time. Extents list the fastest first.
struct BoxedRows {
  const std::byte* data;  ///< on a 16-byte boundary, as is every row
  int64_t pitch;
  int element_bytes;            ///< four stands for f32, which can also be added
  std::array<int64_t, 3> size;  ///< with a third, each run of size[1] rows is bounded by itself
  std::array<int, 2> box;
  bool swizzled = false;  ///< in shared memory, over a box's rows of 64 or 128 bytes
};

CUtensorMap tensor_map(const BoxedRows& rows);

}  // namespace packdot::cuda
