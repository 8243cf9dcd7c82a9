// Small helpers for the front ends, which cannot include the library's own.
#pragma once

#include <fmt/format.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>

#include "packdot/error.h"
#include "packdot/warning.h"

// The library defines some of these names too, and both end up in one program.
namespace packdot {
inline namespace frontend {

/// Throws Error unless `condition` holds. The arguments are evaluated either way.
template <class... Args>
void check(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) throw Error(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  emit_warning(fmt::format(format, std::forward<Args>(args)...));
}

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

/// For ASCII names, whatever the locale.
inline std::string lower_case(std::string name) {
  for (char& c : name) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return name;
}

class Stopwatch {
 public:
  /// The seconds since it was made or last read.
  double lap() {
    const Clock::time_point start = std::exchange(last_, Clock::now());
    return std::chrono::duration<double>(last_ - start).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();
};

}  // namespace frontend
}  // namespace packdot
