// What the tests of formats share.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace packdot {

inline std::vector<float> normal_values(size_t count, float deviation = 0.02F) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal(0.0F, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

inline double rms_error(std::span<const float> actual, std::span<const float> expected) {
  double squares = 0.0;
  for (size_t i = 0; i < expected.size(); ++i) {
    squares += std::pow(double{actual[i]} - expected[i], 2);
  }
  return std::sqrt(squares / static_cast<double>(expected.size()));
}

/// Unlike ==, this tells the two zeros apart.
inline testing::AssertionResult same_bits(std::span<const float> actual,
                                          std::span<const float> expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::bit_cast<uint32_t>(actual[i]) != std::bit_cast<uint32_t>(expected[i])) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

inline testing::AssertionResult same_bytes(std::span<const std::byte> actual,
                                           std::span<const std::byte> expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] != expected[i]) {
      return testing::AssertionFailure() << "byte " << i << " is " << static_cast<int>(actual[i])
                                         << ", not " << static_cast<int>(expected[i]);
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace packdot
