// A sample of each test's cases, for devices on which all of them take too long: a software GPU
// compiles shaders for nearly every case, and an emulator is slow throughout.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <random>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

namespace packdot {

/// PACKDOT_SAMPLED lists how the names of such devices start.
inline bool is_sampled(std::string_view device) {
  const char* const setting = std::getenv("PACKDOT_SAMPLED");
  std::istringstream starts(setting != nullptr ? setting : "");
  for (std::string start; starts >> start;) {
    if (device.starts_with(start)) return true;
  }
  return false;
}

/// A sample is a test's first two cases and a third of the rest. The test's name decides which, so
/// each format gets other shapes, and each run the same.
inline bool next_case_runs(std::string_view device) {
  if (!is_sampled(device)) return true;
  static const testing::TestInfo* test = nullptr;
  static std::mt19937 random;
  static int cases = 0;
  const testing::TestInfo* const current = testing::UnitTest::GetInstance()->current_test_info();
  if (std::exchange(test, current) != current) {
    const std::string_view name = current->name();
    std::seed_seq seed(name.begin(), name.end());
    random.seed(seed);
    cases = 0;
  }
  return ++cases <= 2 || random() % 3 == 0;
}

}  // namespace packdot
