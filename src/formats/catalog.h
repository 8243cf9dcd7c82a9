// What file readers need to know about formats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "packdot/format.h"
#include "packdot/packed_arrays.h"

namespace packdot {

/// The size of a matrix in a format that has one array, as all those of GGUF files do.
inline size_t packed_bytes(Format format, int64_t rows, int64_t cols) {
  return packed_sizes({.format = format, .rows = rows, .cols = cols}).data;
}

constexpr bool has_zero_points(Format format) {
  return format == Format::Q4_ZP || format == Format::Q4_ZP_T;
}

/// Id 42 gives Q2_0; only the file around it can show that it means PQ2_0 or TQ2_0_G128.
std::optional<Format> format_from_gguf_id(uint32_t id);

}  // namespace packdot
