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

constexpr bool is_plain_fp8(Format format) {
  return format == Format::F8_E4M3 || format == Format::W8A8_FP8;
}

/// Refuses a read-only format.
void check_writable(Format format);

/// Whether `scale_type` can give its rows a scale each.
bool takes_row_scales(Format format);
/// Whether `scales` holds an f32 for each row.
bool stores_row_scales(const PackedMatrix& matrix);
/// Whether its groups' scales become f16 as they are unpacked, under a power of two for each row.
bool narrows_scales(const PackedMatrix& matrix);

/// Id 42 gives Q2_0; only the file around it can show that it means PQ2_0 or TQ2_0_G128.
std::optional<Format> format_from_gguf_id(uint32_t id);

}  // namespace packdot
