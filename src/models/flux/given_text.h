#pragma once

#include <cstdint>
#include <vector>

#include "packdot/denoiser.h"

namespace packdot::flux {

/// The Text of a caller's own context, [tokens, context_width], which it checks.
Text given_text(std::vector<float> context, int64_t tokens);

}  // namespace packdot::flux
