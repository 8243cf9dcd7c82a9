#include "packdot/tensor.h"

#include "core/check.h"

namespace packdot {

std::string_view name_of(DType type) {
  switch (type) {
    case DType::F32: return "f32";
    case DType::F16: return "f16";
    case DType::BF16: return "bf16";
    case DType::I32: return "i32";
    case DType::U8: return "u8";
  }
  fail("unknown element type {}", static_cast<int>(type));
}

Tensor Tensor::slice_rows(int64_t first, int64_t count) const {
  check(first >= 0 && count >= 0 && count <= rows - first,
        "slice_rows: {} rows from {} do not fit in {}", count, first, rows);
  return {memory, type, count, cols, stride, offset + first * stride * size_of(type)};
}

Tensor Tensor::slice_cols(int64_t first, int64_t count) const {
  check(first >= 0 && count >= 0 && count <= cols - first,
        "slice_cols: {} columns from {} do not fit in {}", count, first, cols);
  return {memory, type, rows, count, stride, offset + first * size_of(type)};
}

}  // namespace packdot
