// The fixed linear maps of turbo3 and project pages.
#pragma once

#include <span>

#include "packdot/kv_format.h"

namespace packdot::kv {

/// Multiplies each run of `group` values, a power of two, by the orthonormal Hadamard matrix, which
/// is its own inverse.
void rotate(std::span<float> values, int group);

/// Fills `rows` with the [rank, group] basis of a settled Hadamard or Dct format.
void fixed_basis(const PageFormat& format, std::span<float> rows);

}  // namespace packdot::kv
