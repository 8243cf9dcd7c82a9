// The fixed linear maps of turbo3 and project pages.
#pragma once

#include <span>

#include "core/hadamard.h"
#include "packdot/kv_format.h"

namespace packdot::kv {

/// Fills `rows` with the [rank, group] basis of a settled Hadamard or Dct format.
void fixed_basis(const PageFormat& format, std::span<float> rows);

}  // namespace packdot::kv
