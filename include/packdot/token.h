#pragma once

#include <cstdint>

namespace packdot {

/// An index into a model's vocabulary.
using Token = int32_t;

}  // namespace packdot
