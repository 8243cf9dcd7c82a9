#pragma once

#include "backends/cuda/kernels/route.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// All but the outputs.
RouterArgs router_args_of(const Route& op);

/// Launches the router's product, whose logits are in the result. See RouterArgs for `rounded`.
Router launch_router(Launcher& launcher, const Route& op, const Rows& rounded = {});

void launch_choose(Launcher& launcher, const Route& op, const Router& router,
                   float* norm_factors = nullptr);

}  // namespace packdot::cuda
