#pragma once

#include <cstddef>

// A template comes with a model, from anyone, so the time and memory it may use are bounded.
namespace packdot::jinja {

constexpr size_t kMaxSourceBytes = size_t{256} << 10;
/// Of statements and expressions in the source, and of lists and dictionaries in a value.
constexpr int kMaxNesting = 100;
constexpr int kMaxMacroDepth = 16;
/// The characters in any string, the output included.
constexpr size_t kMaxTextSize = size_t{4} << 20;

/// Work is counted in bytes built or compared, and an operation or a turn of a loop is a step.
constexpr size_t kStepCost = 32;
constexpr size_t kMaxSteps = 5'000'000;

/// Starts the count for a rendering on this thread.
void reset_work();
/// Counts work, and fails once there has been too much.
void spend(size_t cost);

/// Counts one level of recursion for as long as it lives.
class Level {
 public:
  Level(int& depth, int limit, const char* what);
  Level(const Level&) = delete;
  Level& operator=(const Level&) = delete;
  ~Level() { --depth_; }

 private:
  int& depth_;
};

}  // namespace packdot::jinja
