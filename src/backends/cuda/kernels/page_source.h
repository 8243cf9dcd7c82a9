// Pools of pages in any format, as the kernels take them.
#pragma once

#include "backends/cuda/kernels/kernel.h"
#include "formats/kv/layout.h"

namespace packdot::cuda {

/// The tokens of a page that the decoders of page_codes.cuh take.
inline constexpr int kCodedPageTokens = 64;

/// The highest rank that is expanded for many queries: one step of the tensor cores.
inline constexpr int kMostExpandedRank = 16;

/// A token's attention keeps a fixed basis as f16, after the page.
constexpr int bytes_with_basis(const kv::PageLayout& layout) {
  return static_cast<int>(layout.bytes) +
         (layout.fixed_basis() ? 2 * layout.format.rank * layout.format.group : 0);
}

/// Which decoder reads a page. Any page can be read as `Other`: slowly, a value at a time.
enum class PageCodes : uint8_t {
  Other,
  LowRank,  ///< sketch and project, by low_rank.cuh
  Halves,
  Affine2,
  Affine3,
  Affine4,
  Affine8,  ///< also int8
  Table2,
  Table3,  ///< also turbo3
  Table4,
};

/// What a decoder needs of a layout. Strides and offsets are in bytes.
struct PageReading {
  PageCodes codes = PageCodes::Other;
  bool is_signed = false;
  bool per_channel = false;
  int rotated = 0;  ///< the size of the groups that turbo3 rotated, or 0
  int zero = 0;     ///< the code that stands for it
  int bytes = 0;
  int group_shift = 0;
  int row_stride = 0;
  int group_stride = 0;
  int scales = 0;  ///< these three are 0 if absent
  int bias = 0;
  int tables = 0;
  int scale_stride = 0;  ///< from row to row, of the bias too
  int table_stride = 0;  ///< from group to group

  constexpr bool is_coded() const { return codes > PageCodes::Halves; }
  /// Whether a token's attention takes the page as it is stored, and not as runs of f16.
  constexpr bool is_read_whole() const { return is_coded() || codes == PageCodes::LowRank; }
  /// What brings decoded values to their true size.
  constexpr float gain() const { return is_coded() ? 2.0F : 1.0F; }
};

/// The keys or the values of a pool. Head h of page p is row p · kv_heads + h.
struct PageSide {
  Rows pages;
  kv::PageLayout layout;
  PageReading reading;
};

/// A pool with its page table. An absent one has no pages.
struct PageSource {
  PageSide keys;
  PageSide values;
  int pages;
  Rows table;

  /// The page at an entry of a sequence's row, or -1.
  constexpr int find(int sequence, int entry) const {
    if (pages == 0) return -1;
    const int page = reinterpret_cast<const int32_t*>(table.row(sequence))[entry];
    return page >= 0 && page < pages ? page : -1;
  }
};

}  // namespace packdot::cuda
