// The value of one element of a page, in f32, for every format and shape.
#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "formats/kv/decode.h"

namespace packdot::cuda {

PACKDOT_DEVICE float fixed_basis_at(const PageFormat& format, int rank, int index) {
  const auto group = static_cast<float>(format.group);
  if (format.basis == ProjectBasis::Hadamard) {
    return __popc((rank + 1) & index) % 2 == 0 ? rsqrtf(group) : -rsqrtf(group);
  }
  return sqrtf(2.0F / group) * cospif((index + 0.5F) * (rank + 1) / group);
}

class PageValues {
 public:
  PACKDOT_DEVICE explicit PageValues(const kv::PageView& page) : page_(page) {}

  PACKDOT_DEVICE float at(int token, int channel) const {
    const PageFormat& format = layout().format;
    const int row = format.per_channel ? channel : token;
    const int col = format.per_channel ? token : channel;
    if (format.mode == PageMode::Escape) return escaped(row, col);
    const Cell cell = {row, col / format.group};
    return layout().low_rank() ? combined(cell, col % format.group)
                               : decoded(cell, col % format.group);
  }

 private:
  using Array = kv::Array;
  struct Cell {
    int row;
    int group;
  };

  PACKDOT_DEVICE const kv::PageLayout& layout() const { return page_.layout; }
  PACKDOT_DEVICE float half_at(Array array, int64_t index) const {
    return load_element(page_[array], DType::F16, index);
  }
  PACKDOT_DEVICE int index_of(Cell cell) const { return cell.row * layout().groups + cell.group; }
  /// Counts the tables, means or bases.
  PACKDOT_DEVICE int64_t part_of(Cell cell) const {
    const int segments = layout().format.segments;
    return segments == 1 ? cell.group : cell.group * segments + layout().segment_of(cell.row);
  }

  PACKDOT_DEVICE float escaped(int row, int col) const {
    const EscapeType type = layout().format.escape;
    const std::byte* numbers = page_[Array::Escape] + row * layout().row_stride();
    if (type == EscapeType::Int8) {
      return static_cast<int8_t>(numbers[col]) * half_at(Array::Scales, row);
    }
    return load_element(numbers, type == EscapeType::F16 ? DType::F16 : DType::F32, col);
  }

  PACKDOT_DEVICE float decoded(Cell cell, int index) const {
    const PageFormat& format = layout().format;
    const std::byte* words = page_[Array::Payload] + cell.row * layout().row_stride() +
                             cell.group * layout().group_stride();
    const auto code = [&](int i) { return static_cast<int>(kv::code_at(words, format.bits, i)); };
    if (format.mode == PageMode::Lut) {
      return half_at(Array::Codebooks, (part_of(cell) << format.bits) + code(index));
    }
    const float scale = half_at(Array::Scales, index_of(cell));
    if (format.mode == PageMode::Affine) {
      return format.symmetric ? scale * (code(index) - layout().zero_code())
                              : scale * code(index) + half_at(Array::Bias, index_of(cell));
    }
    float sum = 0.0F;
#pragma unroll 4
    for (int i = 0; i < format.group; ++i) {
      const float level = half_at(Array::Codebooks, code(i));
      sum += __popc(i & index) % 2 == 0 ? level : -level;
    }
    return sum * scale * rsqrtf(static_cast<float>(format.group));
  }

  PACKDOT_DEVICE float combined(Cell cell, int index) const {
    const PageFormat& format = layout().format;
    const int64_t part = part_of(cell);
    float value = half_at(Array::Mean, part * format.group + index);
#pragma unroll 1
    for (int r = 0; r < format.rank; ++r) {
      value += half_at(Array::Coeffs, int64_t{index_of(cell)} * format.rank + r) *
               (layout().fixed_basis()
                    ? fixed_basis_at(format, r, index)
                    : half_at(Array::Basis, (part * format.rank + r) * format.group + index));
    }
    return value;
  }

  kv::PageView page_;
};

}  // namespace packdot::cuda
