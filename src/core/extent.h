#pragma once

#include "packdot/tensor.h"

namespace packdot {

/// The bytes from a tensor's first element to the end of its last.
inline int64_t extent_of(const Tensor& tensor) {
  if (tensor.rows <= 0 || tensor.cols <= 0) return 0;
  return ((tensor.rows - 1) * tensor.stride + tensor.cols) * size_of(tensor.type);
}

}  // namespace packdot
