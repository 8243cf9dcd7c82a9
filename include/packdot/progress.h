#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace packdot {

/// Told how many bytes of a file have been written or downloaded. Throwing cancels the work.
using Progress = std::function<void(std::string_view file, uint64_t done, uint64_t total)>;

}  // namespace packdot
