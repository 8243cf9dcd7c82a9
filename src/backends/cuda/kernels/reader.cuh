#pragma once

#include "backends/cuda/kernels/elements.cuh"

namespace packdot::cuda {

/// Calls `body(read)`, where `read(row, col, count)` is load_floats<N>. If every such run is
/// `whole` and aligned, it has no branches, so that the loads of an unrolled loop are in flight
/// together.
template <int N, class Body>
PACKDOT_DEVICE void with_reader(const Rows& from, bool whole, Body body) {
  if (!whole || (reinterpret_cast<uintptr_t>(from.data) | from.pitch) % 16 != 0) {
    return body(
        [&](int64_t row, int64_t col, int count) { return load_floats<N>(from, row, col, count); });
  }
  with_constant_type(from.type, [&](DType type) {
    body([&](int64_t row, int64_t col, int) {
      return load_aligned<N>(from.row(row) + col * size_of(type), type);
    });
  });
}

}  // namespace packdot::cuda
