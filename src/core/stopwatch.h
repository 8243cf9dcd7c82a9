#pragma once

#include <chrono>
#include <utility>

namespace packdot {

class Stopwatch {
 public:
  /// The milliseconds since it was made or last read.
  double lap() {
    const Clock::time_point start = std::exchange(last_, Clock::now());
    return std::chrono::duration<double, std::milli>(last_ - start).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();
};

}  // namespace packdot
