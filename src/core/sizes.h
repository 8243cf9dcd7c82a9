#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace packdot {

/// As in "1.25 GB".
inline std::string readable_size(uint64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 1e9) return fmt::format("{:.2f} GB", size / 1e9);
  if (size >= 1e6) return fmt::format("{:.1f} MB", size / 1e6);
  if (size >= 1e3) return fmt::format("{:.1f} kB", size / 1e3);
  return fmt::format("{} B", bytes);
}

/// The message of an OutOfMemory. `where` is as in "the host".
inline std::string shortage(uint64_t needed, std::string_view where, std::optional<uint64_t> free) {
  return fmt::format("out of memory: cannot allocate {} on {}{}", readable_size(needed), where,
                     free ? fmt::format(", which has {} free", readable_size(*free)) : "");
}

}  // namespace packdot
