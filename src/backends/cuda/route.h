#pragma once

#include "backends/cuda/kernels/route.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// Of a Route or an Experts.
Choices choices_of(const auto& op, int among) {
  return {rows_of(op.experts), rows_of(op.shares), static_cast<int>(op.experts.cols), among};
}

/// All but the outputs.
RouterArgs router_args_of(const Route& op, const Norm& rounded_norm = {});

/// Launches the router's product, whose logits are in the result. See RouterArgs for `rounded`.
Router launch_router(Launcher& launcher, const Route& op, const Rows& rounded = {},
                     const Norm& rounded_norm = {});

void launch_choose(Launcher& launcher, const Route& op, const Router& router,
                   float* norm_factors = nullptr);

}  // namespace packdot::cuda
