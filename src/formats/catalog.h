// What file readers need to know about formats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "packdot/format.h"

namespace packdot {

/// The bytes in each array of a PackedMatrix.
struct PackedSizes {
  uint64_t data = 0;
  uint64_t scales = 0;
  uint64_t zeros = 0;
};

/// The sizes that a matrix's format, shape and options call for; its arrays are not looked at.
/// Refuses a shape that the format cannot hold.
PackedSizes packed_sizes(const PackedMatrix& matrix);

/// The size of a matrix in a format that has one array, as all those of GGUF files do.
inline size_t packed_bytes(Format format, int64_t rows, int64_t cols) {
  return packed_sizes({.format = format, .rows = rows, .cols = cols}).data;
}

constexpr bool has_zero_points(Format format) {
  return format == Format::Q4_ZP || format == Format::Q4_ZP_T;
}

/// What a copy of a matrix is like once its rows have been unpacked and packed again.
PackedMatrix without_arrays(const PackedMatrix& matrix);

/// The same matrix, in memory of its own.
PackedMatrix owning_copy(PackedMatrix matrix);

/// Refuses a matrix whose arrays do not have its packed_sizes().
void validate(const PackedMatrix& matrix);

/// Id 42 gives Q2_0; only the file around it can show that it means PQ2_0 or TQ2_0_G128.
std::optional<Format> format_from_gguf_id(uint32_t id);

}  // namespace packdot
