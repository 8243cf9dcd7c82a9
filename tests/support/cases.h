// Tests of properties, on cases that are drawn from seeds.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <random>
#include <string>

namespace packdot {

/// Gives the same on every platform, which the standard's distributions do not.
class Draw {
 public:
  explicit Draw(uint64_t seed) : random_(seed) {}

  uint64_t seed() { return random_(); }
  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  auto among(const auto& choices) { return choices[between(0, std::ssize(choices) - 1)]; }

  /// 1 to `most`: small ones as often as large ones, and often next to a power of two.
  int size(int most) {
    const int power = 1 << between(0, std::ilogb(most));
    return std::clamp(one_in(3) ? power + between(-1, 1) : between(power, 2 * power), 1, most);
  }

 private:
  std::mt19937_64 random_;
};

/// Checks `count` cases, up to the first that fails. PACKDOT_SEED is the seed of the first, and
/// PACKDOT_CASES replaces the count.
void for_cases(int count, const auto& check_case) {
  const auto setting = [](const char* name, int fallback) {
    const char* text = std::getenv(name);
    return text != nullptr ? std::stoi(text) : fallback;
  };
  const int first = setting("PACKDOT_SEED", 1);
  const int end = first + setting("PACKDOT_CASES", count);
  for (int seed = first; seed < end && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("PACKDOT_SEED=" + std::to_string(seed));
    Draw draw(seed);
    check_case(draw);
  }
}

}  // namespace packdot
