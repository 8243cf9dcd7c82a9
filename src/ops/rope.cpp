#include "packdot/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check.h"
#include "ops/op.h"

namespace packdot {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

void check_positive(std::string_view name, double value) {
  check(std::isfinite(value) && value > 0, "rope: {} must be positive, not {}", name, value);
}

std::vector<double> plain_frequencies(int head_size, double base) {
  check(head_size > 0 && head_size <= kMaxHeadSize && head_size % 2 == 0,
        "rope: the head size must be even and 2 to {}, not {}", kMaxHeadSize, head_size);
  check(std::isfinite(base) && base > 1, "rope: the base must be above 1, not {}", base);
  std::vector<double> frequencies(head_size / 2);
  for (int j = 0; j < head_size / 2; ++j) frequencies[j] = std::pow(base, -2.0 * j / head_size);
  return frequencies;
}

/// How much of the scaling pair `j` takes, from 0 to 1.
double scaled_share(const RopeSettings& settings, int j) {
  if (settings.scaling != RopeScaling::Yarn) return settings.scaling == RopeScaling::Linear ? 1 : 0;
  const auto context = static_cast<double>(settings.original_context);
  check_positive("the original context", context);
  const auto pair_that_turns = [&](double turns) {
    return settings.head_size * std::log(context / (kTurn * turns)) / (2 * std::log(settings.base));
  };
  const double fast = pair_that_turns(32), slow = pair_that_turns(1);
  const double first = std::max(0.0, settings.truncate ? std::floor(fast) : fast);
  const double last =
      std::min(settings.head_size - 1.0, settings.truncate ? std::ceil(slow) : slow);
  return std::clamp((j - first) / std::max(0.001, last - first), 0.0, 1.0);
}

}  // namespace

RopeTable rope_table(const RopeSettings& settings) {
  const std::vector<double> plain = plain_frequencies(settings.head_size, settings.base);
  check_positive("the scaling factor", settings.factor);
  check(settings.divisors.empty() || settings.divisors.size() == plain.size(),
        "rope: {} pairs cannot have {} divisors", plain.size(), settings.divisors.size());
  RopeTable table;
  for (int j = 0; j < settings.head_size / 2; ++j) {
    const double divisor = settings.divisors.empty() ? 1 : settings.divisors[j];
    check_positive("a divisor", divisor);
    const double share = scaled_share(settings, j);
    table.frequencies.push_back(
        static_cast<float>(plain[j] / divisor * (1 - share + share / settings.factor)));
  }
  check_positive("the gain", settings.gain);
  const bool grows = settings.scaling == RopeScaling::Yarn && settings.factor > 1;
  table.magnitude =
      static_cast<float>(settings.gain * (grows ? 1 + 0.1 * std::log(settings.factor) : 1));
  return table;
}

std::vector<float> llama3_divisors(int head_size, double base, const Llama3Scaling& scaling) {
  const double low = scaling.low_frequency_factor;
  const double high = scaling.high_frequency_factor;
  const auto context = static_cast<double>(scaling.original_context);
  check_positive("the scaling factor", scaling.factor);
  check_positive("the original context", context);
  check(low <= high, "rope: the low frequency factor, {}, is above the high one, {}", low, high);
  std::vector<float> divisors;
  for (const double frequency : plain_frequencies(head_size, base)) {
    const double turns = context * frequency / kTurn;
    const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    divisors.push_back(static_cast<float>(1 / (kept + (1 - kept) / scaling.factor)));
  }
  return divisors;
}

}  // namespace packdot
