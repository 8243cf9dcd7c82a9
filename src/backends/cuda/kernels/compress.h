// Encoding full pages on the device. A block takes the keys or the values of one head of a page.
#pragma once

#include <bit>

#include "backends/cuda/kernels/attention.h"
#include "core/math.h"
#include "formats/kv/layout.h"

namespace packdot::cuda {

/// What an encoder works in: floats, in shared memory if they fit there.
struct CompressScratch {
  /// A *cell* is one group of one row, then two floats for the encoder. An odd pitch lets
  /// neighbouring threads take neighbouring cells without bank conflicts.
  int cell_pitch = 0;
  int span = 0;  ///< lut: the floats in which a table's values are sorted
  int side = 0;  ///< learned bases: the even side of a Gram matrix
  /// Where the arrays after the cells start.
  int64_t first = 0;   ///< lut: the sorted values; learned bases: the Gram matrices, in doubles
  int64_t second = 0;  ///< lut: the levels; learned bases: the bases
  int64_t floats = 0;

  explicit CompressScratch(const kv::PageLayout& layout) {
    const PageFormat& format = layout.format;
    const int64_t groups = layout.groups;
    cell_pitch = (format.group + 2) | 1;
    floats = second = first = round_up(layout.rows * groups * cell_pitch, 2);
    if (format.mode == PageMode::Lut) {
      span = std::bit_ceil<unsigned>(ceil_div(layout.rows, format.segments) * format.group);
      second = first + groups * format.segments * span;
      floats = second + (groups * format.segments << format.bits);
    } else if (layout.has(kv::Array::Basis)) {
      side = static_cast<int>(round_up(std::min(format.group, layout.cols), 2));
      second = first + 2 * groups * side * (side + 1);
      floats = second + groups * format.rank * format.group;
    }
  }
};

struct CompressSide {
  Rows pages;
  kv::PageLayout layout;
  CompressScratch scratch;
};

struct CompressArgs {
  static constexpr int kThreads = 512;

  PagePool pool;
  std::array<CompressSide, 2> sides;  ///< keys, then values
  int64_t pages;                      ///< in the compressed pool
  Rows bounds;
  const int32_t* sources;
  const int32_t* targets;
  int64_t tasks;
  Rows scratch;  ///< a row for each block; absent if it is in shared memory
};

Kernel<CompressArgs> compress_kernel();

}  // namespace packdot::cuda
