#include "models/flux/checks.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"

namespace packdot::flux {

void check_text(const Text& text) {
  check(text.tokens >= 1 && text.tokens <= kMostTextTokens,
        "a text must have 1 to {} tokens, not {}", kMostTextTokens, text.tokens);
}

void check_grid(LatentGrid grid) {
  check(grid.rows >= 1 && grid.cols >= 1 && grid.tokens() <= kMostImageTokens,
        "a latent must have 1 to {} tokens, not {} rows of {}", kMostImageTokens, grid.rows,
        grid.cols);
}

void check_joint_tokens(int64_t tokens) {
  check(tokens <= kMostImageTokens,
        "the picture and its references have {} tokens together, and the limit is {}", tokens,
        kMostImageTokens);
}

void check_references(const DenoiserConfig& config, LatentGrid grid,
                      std::span<const Latent> references) {
  int64_t tokens = grid.tokens();
  for (const Latent& reference : references) {
    check_grid(reference.grid);
    check_values("a reference", reference.values, reference.grid.tokens() * config.latent_channels);
    tokens += reference.grid.tokens();
  }
  check_joint_tokens(tokens);
}

void check_strength(float strength) {
  check(strength > 0 && strength <= 1, "the strength must be above 0 and at most 1, not {}",
        strength);
}

int64_t count_not_finite(std::span<const float> values) {
  return std::ranges::count_if(values, [](float value) { return !std::isfinite(value); });
}

void check_finite(std::string_view name, int64_t not_finite, int64_t count) {
  check(not_finite == 0, "{} is not finite in {} of its {} values", name, not_finite, count);
}

void check_values(std::string_view name, std::span<const float> values, int64_t count) {
  check(std::ssize(values) == count, "{} must have {} values, not {}", name, count, values.size());
  check_finite(name, count_not_finite(values), count);
}

Statistics statistics_of(std::span<const float> values) {
  Statistics result;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    result.min = result.finite == 0 ? value : std::min(result.min, value);
    result.max = result.finite == 0 ? value : std::max(result.max, value);
    result.mean += value;
    ++result.finite;
  }
  result.non_finite = std::ssize(values) - result.finite;
  if (result.finite == 0) return result;
  result.mean /= static_cast<double>(result.finite);
  double squares = 0;
  for (const double value : values) {
    if (std::isfinite(value)) squares += (value - result.mean) * (value - result.mean);
  }
  result.deviation = std::sqrt(squares / static_cast<double>(result.finite));
  return result;
}

}  // namespace packdot::flux
