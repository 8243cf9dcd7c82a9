// What the device's encoders share. A whole block calls everything here.
#pragma once

#include <cfloat>

#include "backends/cuda/kernels/compress.h"
#include "backends/cuda/kernels/elements.cuh"
#include "formats/kv/constants.h"

namespace packdot::cuda {

/// Divides `count` items among the block's threads, and waits for all of them.
template <class Body>
PACKDOT_DEVICE void in_block(int count, Body body) {
  for (int i = threadIdx.x; i < count; i += CompressArgs::kThreads) body(i);
  __syncthreads();
}

/// Holds the stored matrix as cells, and fills the arrays of a page from them.
class PageWriter {
 public:
  PACKDOT_DEVICE PageWriter(const CompressSide& side, std::byte* page, float* scratch)
      : layout(side.layout), plan(side.scratch), scratch(scratch), page_(page) {}

  /// Takes f16 [tokens, head size], bounded as on the host, and clears the page.
  PACKDOT_DEVICE void load(const std::byte* source) const {
    const PageFormat& format = layout.format;
    const bool plain = format.mode == PageMode::Escape && format.escape == EscapeType::F32;
    const float limit = plain ? FLT_MAX : kv::kLargestInput;
    const int cols = layout.padded_cols();
    const int inner = format.per_channel ? layout.rows : cols;
    const int count = layout.rows * cols;
    const auto place = [&](int i) -> int2 {
      return format.per_channel ? int2{i % inner, i / inner} : int2{i / inner, i % inner};
    };
    // The loads of a batch come before its stores, which for all the compiler knows may alias them.
    constexpr int kBatch = 16, kStep = CompressArgs::kThreads;
    for (int first = threadIdx.x; first < count; first += kBatch * kStep) {
      float values[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int i = first + n * kStep;
        values[n] = i < count && place(i).y < layout.cols
                        ? load_element(source, DType::F16, i / inner * layout.head_size + i % inner)
                        : 0.0F;
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (first + n * kStep >= count) break;
        const auto [row, col] = place(first + n * kStep);
        cell(row, col / format.group)[col % format.group] =
            isnan(values[n]) ? 0.0F : fminf(limit, fmaxf(-limit, values[n]));
      }
    }
    in_block(layout.bytes / 4, [&](int i) { reinterpret_cast<uint32_t*>(page_)[i] = 0; });
  }

  PACKDOT_DEVICE int cells() const { return layout.rows * layout.groups; }
  PACKDOT_DEVICE float* cell(int index) const { return scratch + index * plan.cell_pitch; }
  PACKDOT_DEVICE float* cell(int row, int group) const { return cell(row * layout.groups + group); }
  PACKDOT_DEVICE std::byte* operator[](kv::Array array) const { return layout.find(page_, array); }

  /// One thread calls this.
  PACKDOT_DEVICE void put_half(kv::Array array, int64_t index, float value) const {
    store_element({(*this)[array], 0, DType::F16}, 0, index, value);
  }

  /// Replaces each value by `code(cell, value)`, and packs those codes.
  template <class Code>
  PACKDOT_DEVICE void put_codes(Code code) const {
    const int size = layout.format.group, bits = layout.format.bits;
    in_block(cells() * size, [&](int i) {
      float& value = cell(i / size)[i % size];
      value = __int_as_float(code(i / size, value));
    });
    in_block(cells() * layout.words, [&](int i) {
      const int index = i / layout.words, first = i % layout.words * 32;
      uint32_t word = 0;
      for (int j = first / bits; j < size && j * bits < first + 32; ++j) {
        const uint32_t own = __float_as_uint(cell(index)[j]);
        word |= j * bits < first ? own >> (first - j * bits) : own << (j * bits - first);
      }
      *reinterpret_cast<uint32_t*>(page_ + index / layout.groups * layout.row_stride() +
                                   index % layout.groups * layout.group_stride() + first / 8) =
          word;
    });
  }

  const kv::PageLayout& layout;
  const CompressScratch& plan;
  float* scratch;

 private:
  std::byte* page_;
};

}  // namespace packdot::cuda
