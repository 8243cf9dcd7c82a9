#pragma once

#include <span>

namespace packdot {

/// Multiplies each run of `group` values, a power of two, by the orthonormal Hadamard matrix, which
/// is its own inverse.
void rotate(std::span<float> values, int group);

}  // namespace packdot
