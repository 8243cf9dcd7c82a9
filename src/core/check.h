#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "packdot/error.h"
#include "packdot/warning.h"

namespace packdot {

/// Throws Error with a formatted message.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// Throws an error of the kind of `cause`, whose message is usually among the arguments.
template <class... Args>
[[noreturn]] void fail_like(const Error& cause, fmt::format_string<Args...> format,
                            Args&&... args) {
  const std::string message = fmt::format(format, std::forward<Args>(args)...);
  if (dynamic_cast<const OutOfMemory*>(&cause) != nullptr) throw OutOfMemory(message);
  throw Error(message);
}

/// Fails unless `condition` holds. The arguments are evaluated either way.
template <class... Args>
void check(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) [[unlikely]] {
    fail(format, std::forward<Args>(args)...);
  }
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  emit_warning(fmt::format(format, std::forward<Args>(args)...));
}

inline void check_count(std::string_view name, int64_t value, int64_t most) {
  check(value >= 1 && value <= most, "{} must be 1 to {}, not {}", name, most, value);
}

}  // namespace packdot
