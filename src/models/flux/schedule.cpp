// The times and the noise that denoising starts from.
#include <cmath>
#include <numbers>
#include <random>

#include "core/check.h"
#include "core/math.h"
#include "models/flux/checks.h"

namespace packdot {

std::vector<float> denoise_schedule(int64_t image_tokens, int steps) {
  check(steps >= 1 && steps <= kMostSteps, "the number of steps must be 1 to {}, not {}",
        kMostSteps, steps);
  check(image_tokens >= 1 && image_tokens <= kMostImageTokens,
        "a latent must have 1 to {} tokens, not {}", kMostImageTokens, image_tokens);
  // The model's makers fitted the shift at 200 and at 10 steps. Its jump at 4300 tokens is theirs.
  const auto tokens = static_cast<double>(image_tokens);
  const double at_200 = 0.00016927 * tokens + 0.45666666;
  const double at_10 = 8.73809524e-5 * tokens + 1.89833333;
  const double shift =
      std::exp(image_tokens > 4300 ? at_200 : at_200 + (steps - 200) * (at_200 - at_10) / 190);
  std::vector<float> times;
  for (int i = 0; i <= steps; ++i) {
    const double even = 1 - static_cast<double>(i) / steps;
    times.push_back(static_cast<float>(shift * even / (shift * even + 1 - even)));
  }
  return times;
}

std::vector<float> seeded_noise(uint64_t seed, int64_t count) {
  check(count >= 0, "seeded_noise: {} values are not possible", count);
  const auto low = static_cast<uint32_t>(seed);
  std::mt19937 random(low);
  if (seed != low) {
    std::seed_seq halves = {low, static_cast<uint32_t>(seed >> 32)};
    random.seed(halves);
  }
  // Box and Muller's transform, on the halves of each 16 uniform values.
  constexpr int kPairs = 8;
  std::vector<float> noise(round_up(count, 2 * kPairs));
  for (float& value : noise) value = static_cast<float>(random() & 0xFFFFFF) * 0x1p-24F;
  for (size_t first = 0; first < noise.size(); first += 2 * kPairs) {
    for (size_t i = first; i < first + kPairs; ++i) {
      const double radius = std::sqrt(-2 * std::log(1.0 - noise[i]));
      const double angle = 2 * std::numbers::pi * noise[i + kPairs];
      noise[i] = static_cast<float>(radius * std::cos(angle));
      noise[i + kPairs] = static_cast<float>(radius * std::sin(angle));
    }
  }
  noise.resize(count);
  return noise;
}

}  // namespace packdot
