#pragma once

#include <cstddef>
#include <span>

namespace packdot::kv {

/// Fills the rows of `vectors` with the leading right singular vectors of `block`. Both have `cols`
/// columns, and the block is finite. Rows beyond the block's rank may be zero.
void leading_directions(std::span<const float> block, size_t cols, std::span<float> vectors);

}  // namespace packdot::kv
