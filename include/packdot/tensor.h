#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "packdot/export.h"

namespace packdot {

enum class DType : uint8_t { F32, F16, BF16, I32, U8 };

constexpr int64_t size_of(DType type) {
  return type == DType::U8 ? 1 : type == DType::F16 || type == DType::BF16 ? 2 : 4;
}

constexpr bool is_float(DType type) {
  return type == DType::F32 || type == DType::F16 || type == DType::BF16;
}

PACKDOT_API std::string_view name_of(DType type);

/// A row-major matrix in a device's memory, not owned. A vector is one row, and the heads of a
/// token lie side by side in its row. A default Tensor stands for an absent optional operand.
struct PACKDOT_API Tensor {
  /// A pointer on the CPU and CUDA. The offset is apart because a back end may use handles.
  void* memory = nullptr;
  DType type = DType::F32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = cols;  ///< elements from one row to the next
  int64_t offset = 0;     ///< bytes from the start of `memory`

  explicit operator bool() const { return memory != nullptr; }

  Tensor slice_rows(int64_t first, int64_t count) const;
  Tensor slice_cols(int64_t first, int64_t count) const;

  /// The start of a row, on devices whose memory is addressed by pointers.
  template <class T = std::byte>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(memory) + offset +
                                index * stride * size_of(type));
  }
};

}  // namespace packdot
