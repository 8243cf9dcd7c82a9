#pragma once

#include <cuda.h>

#include <array>

#include "backends/cuda/kernels/kernel.h"

namespace packdot::cuda {

/// An array of rows that TMA moves a box at a time. Extents list the fastest first.
struct BoxedRows {
  const std::byte* data;  ///< on a 16-byte boundary, as is every row
  int64_t pitch;
  int element_bytes;            ///< where a store adds, two stands for bf16 and four for f32
  std::array<int64_t, 3> size;  ///< with a third, each run of size[1] rows is bounded by itself
  std::array<int, 2> box;
  bool swizzled = false;  ///< in shared memory, over a box's rows of 64 or 128 bytes
};

CUtensorMap tensor_map(const BoxedRows& rows);

/// The same, where the rows are the pixels of a picture. A box is then one tap of the 3×3 windows
/// around a run of pixels, with zeros beyond the edges.
CUtensorMap windows_map(const BoxedRows& pixels, int64_t width);

}  // namespace packdot::cuda
