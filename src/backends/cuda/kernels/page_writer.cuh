// What the device's encoders share. A whole block calls everything here.
#pragma once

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

  /// Takes f16 [tokens, head size], and clears the page. If a value is not finite, it sets every
  /// bit of the page instead, and returns false.
  PACKDOT_DEVICE bool load(const std::byte* source) const {
    const PageFormat& format = layout.format;
    bool finite = true;
    const int channels = format.per_channel ? layout.rows : layout.padded_cols();
    const int tokens = format.per_channel ? layout.padded_cols() : layout.rows;
    // A thread takes a run of tokens in one channel. So it divides once, and its loads overlap.
    constexpr int kRun = 16;
    for (int i = threadIdx.x; i < channels * ceil_div(tokens, kRun); i += CompressArgs::kThreads) {
      const int channel = i % channels, first = i / channels * kRun;
      const int known = channel < layout.head_size ? layout.tokens - first : 0;
      const auto* from = reinterpret_cast<const uint16_t*>(source) + first * layout.head_size;
      uint16_t run[kRun];
#pragma unroll
      for (int n = 0; n < kRun; ++n) run[n] = n < known ? from[n * layout.head_size + channel] : 0;

      const int col = format.per_channel ? first : channel;
      float* to = cell(format.per_channel ? channel : first, col / format.group);
      int at = col % format.group;
#pragma unroll
      for (int n = 0; n < kRun; ++n) {
        const float value = widen_f16(run[n]);
        finite &= isfinite(value);
        if (first + n < tokens) to[at] = value;
        if (!format.per_channel) {
          to += layout.groups * plan.cell_pitch;
        } else if (++at == format.group) {
          to += plan.cell_pitch, at = 0;
        }
      }
    }
    finite = __syncthreads_and(finite) != 0;
    in_block(layout.bytes / 4,
             [&](int i) { reinterpret_cast<uint32_t*>(page_)[i] = finite ? 0 : ~0U; });
    return finite;
  }

  PACKDOT_DEVICE int cells() const { return layout.rows * layout.groups; }
  PACKDOT_DEVICE float* cell(int index) const { return scratch + index * plan.cell_pitch; }
  PACKDOT_DEVICE float* cell(int row, int group) const { return cell(row * layout.groups + group); }
  PACKDOT_DEVICE std::byte* operator[](kv::Array array) const { return layout.find(page_, array); }

  /// One thread calls this.
  PACKDOT_DEVICE void put_half(kv::Array array, int64_t index, float value) const {
    constexpr uint16_t kHostNan = 0x7E00;  // cvt has another, and a page must have the host's bytes
    reinterpret_cast<uint16_t*>((*this)[array])[index] =
        fabsf(value) < kF16Overflow ? pack_f16x2(value, 0.0F) : kHostNan;
  }

  /// Packs `code(cell, value)` for each value.
  template <class Code>
  PACKDOT_DEVICE void put_codes(Code code) const {
    const int size = layout.format.group, bits = layout.format.bits;
    in_block(cells() * layout.words, [&](int i) {
      const int index = i / layout.words, first = i % layout.words * 32;
      uint32_t word = 0;
      for (int j = first / bits; j < size && j * bits < first + 32; ++j) {
        const uint32_t own = code(index, cell(index)[j]);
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
