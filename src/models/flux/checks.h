// The limits of the image models, and the checks of what they are given and what they give.
#pragma once

#include <span>
#include <string_view>

#include "packdot/denoiser.h"

namespace packdot::flux {

inline constexpr int kMostTextTokens = 8192;

void check_grid(LatentGrid grid);
void check_joint_tokens(int64_t tokens);
void check_references(const DenoiserConfig& config, LatentGrid grid,
                      std::span<const Latent> references);
void check_strength(float strength);
void check_text(const Text& text);
int64_t count_not_finite(std::span<const float> values);
void check_finite(std::string_view name, int64_t not_finite, int64_t count);
/// They must be finite, and `count` in number.
void check_values(std::string_view name, std::span<const float> values, int64_t count);
Statistics statistics_of(std::span<const float> values);

}  // namespace packdot::flux
