// What host code knows of a kernel: its address and the struct it takes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "packdot/tensor.h"

namespace packdot::cuda {

/// The most shared memory that sm_86, sm_89 and sm_120 give a block. Every kernel outside hopper/
/// has a shape within it for all that it takes.
inline constexpr int kPortableSharedBytes = 99 * 1024;

template <class Args>
struct Kernel {
  const void* function;
  const char* name;
};

template <class Args>
Kernel<Args> make_kernel(void (*function)(Args), const char* name) {
  return {reinterpret_cast<const void*>(function), name};
}

/// A tensor without its shape. Null stands for an absent operand.
struct Rows {
  std::byte* data = nullptr;
  int64_t pitch = 0;  ///< bytes from one row to the next
  DType type = DType::F32;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr std::byte* row(int64_t index) const { return data + index * pitch; }
  /// Whether every row starts on a 16-byte boundary.
  bool aligned() const { return (reinterpret_cast<uintptr_t>(data) | pitch) % 16 == 0; }
};

inline Rows rows_of(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.row(0), tensor.stride * size_of(tensor.type), tensor.type};
}

}  // namespace packdot::cuda
