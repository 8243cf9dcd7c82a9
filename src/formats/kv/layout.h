// Where the arrays of a compressed KV page lie in its bytes, on the host and on every device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "packdot/kv_format.h"

namespace packdot::kv {

inline constexpr int kMostPageTokens = 1 << 16;
inline constexpr int kMostPageChannels = 1 << 12;  ///< for the head size and the group size

/// In the order of their bytes. All but Payload and Escape hold f16.
enum class Array : uint8_t {
  Payload,    ///< u32 [groups, rows, words] or [rows, groups, words]
  Escape,     ///< [rows, cols] of the escape type
  Scales,     ///< [rows, groups]; an int8 escape page has one group
  Bias,       ///< [rows, groups]
  Codebooks,  ///< Lut: [groups, segments, 2^bits]. Turbo3: [8]
  Coeffs,     ///< [rows, groups, rank]
  Basis,      ///< [groups, segments, rank, group], unless it is fixed or shared
  Mean,       ///< [groups, segments, group]
};
inline constexpr int kArrays = 8;

constexpr int element_bytes(EscapeType type) {
  return type == EscapeType::F32 ? 4 : type == EscapeType::F16 ? 2 : 1;
}

struct PageLayout {
  /// Throws if no such page is possible.
  explicit PageLayout(const PageShape& shape);

  /// As given, but rank and segments are cut to what the page allows, and the fields that the mode
  /// ignores are set to what generic code may assume: 3 bits for Turbo3, 1 segment, and so on.
  PageFormat format;
  int tokens;
  int head_size;
  /// The stored matrix: [tokens, head_size], or its transpose for a per-channel page.
  int rows;
  int cols;
  int groups;     ///< in a row
  int words = 0;  ///< of one row's codes in one group
  /// Each array starts at a multiple of 16 bytes, and some array follows the payload, so a 16-byte
  /// load from anywhere in it stays within the page.
  std::array<int64_t, kArrays> offsets = {};
  std::array<int64_t, kArrays> sizes = {};  ///< in bytes, without padding; 0 if absent
  int64_t bytes = 0;

  constexpr bool has(Array array) const { return size_of(array) > 0; }
  constexpr int64_t size_of(Array array) const { return sizes[static_cast<int>(array)]; }
  template <class Byte>
  constexpr Byte* find(Byte* page, Array array) const {
    return page + offsets[static_cast<int>(array)];
  }

  constexpr int padded_cols() const { return groups * format.group; }
  constexpr int segment_of(int row) const {
    return static_cast<int>(int64_t{row} * format.segments / rows);
  }
  /// The first row of a segment, or `rows` for the one after the last.
  constexpr int segment_start(int segment) const {
    return static_cast<int>((int64_t{segment} * rows + format.segments - 1) / format.segments);
  }

  /// Bytes from one row's codes or numbers to the next row's, and likewise for groups.
  constexpr int64_t row_stride() const {
    if (format.mode == PageMode::Escape) return int64_t{cols} * element_bytes(format.escape);
    return int64_t{4} * words * (format.order == PayloadOrder::GroupMajor ? 1 : groups);
  }
  constexpr int64_t group_stride() const {
    return int64_t{4} * words * (format.order == PayloadOrder::GroupMajor ? rows : 1);
  }

  /// The code that stands for 0 in a symmetric affine page, and 0 in any other.
  constexpr int zero_code() const { return format.symmetric ? (1 << (format.bits - 1)) - 1 : 0; }

  constexpr bool low_rank() const { return !holds_values(format); }
  /// The basis is f16 [groups, rank, group], and is kept apart from the pages.
  constexpr bool shares_basis() const {
    return format.mode == PageMode::Project && format.basis == ProjectBasis::SvdShared;
  }
  constexpr bool fixed_basis() const {
    return format.mode == PageMode::Project &&
           (format.basis == ProjectBasis::Hadamard || format.basis == ProjectBasis::Dct);
  }
};

/// The bytes of a page, for reading.
struct PageView {
  const PageLayout& layout;
  const std::byte* bytes;
  const std::byte* shared_basis = nullptr;

  constexpr const std::byte* operator[](Array array) const {
    return array == Array::Basis && layout.shares_basis() ? shared_basis
                                                          : layout.find(bytes, array);
  }
};

}  // namespace packdot::kv
