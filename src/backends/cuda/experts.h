#pragma once

#include "packdot/ops.h"

namespace packdot::cuda {

/// Whether the router's product can also round the tokens for the experts.
bool is_fusable_route(const Experts& op);

}  // namespace packdot::cuda
