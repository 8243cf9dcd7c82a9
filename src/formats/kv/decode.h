// What the bytes of a page mean. Kernels are checked against this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/floats.h"
#include "formats/kv/layout.h"

namespace packdot::kv {

/// Code `index` of the little-endian bit string at `words`.
constexpr uint32_t code_at(const std::byte* words, int bits, int index) {
  const int first = index * bits;
  auto window = std::to_integer<uint32_t>(words[first / 8]);
  if (first % 8 + bits > 8) window |= std::to_integer<uint32_t>(words[first / 8 + 1]) << 8;
  return window >> (first % 8) & ((1U << bits) - 1);
}

inline float half_at(const std::byte* array, int64_t index) {
  return load_float(array, DType::F16, index);
}

/// One row of the stored matrix, with its padding: layout.padded_cols() values. A turbo3 row is
/// left rotated, so that a kernel can rotate its queries or its sums instead.
void decode_stored_row(const PageView& page, int row, std::span<float> values);

/// The whole page as [tokens, head_size], for statistics and tests. Attention never needs it.
void decode_page(const PageView& page, std::span<float> values);

}  // namespace packdot::kv
