#pragma once

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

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

inline double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

}  // namespace packdot
