// Chooses and launches the experts' products for few tokens. Each takes only what it suits.
#pragma once

#include <optional>

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

bool suits_pair_matvec(const Gpu& gpu, SchemeId id, const ExpertProduct& product, int64_t tokens);
void launch_pair_matvec(Launcher& launcher, SchemeId id, ExpertProduct product, int64_t tokens,
                        const Router& router = {});

bool suits_expert_matvec(const Gpu& gpu, SchemeId id, const ExpertProduct& product, int64_t tokens);
/// `next` is the product that follows on the same lists.
void launch_expert_matvec(Launcher& launcher, SchemeId id, ExpertProduct product, int64_t tokens,
                          const std::optional<ExpertProduct>& next = {});

}  // namespace packdot::cuda
