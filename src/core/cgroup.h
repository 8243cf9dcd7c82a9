// What Linux, with control groups of version 1 or 2, leaves to this process. `root` is the folder
// that holds proc and sys. Files that cannot be read set no limit.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

namespace packdot {

/// In cores' worth of time.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// The bytes that it can still fill, in memory or swap. Cached files count as free.
std::optional<uint64_t> unused_memory(const std::filesystem::path& root = "/");

/// The number after `name` in a file such as /proc/meminfo, in bytes if it is followed by "kB".
std::optional<double> named_number(const std::filesystem::path& file, std::string_view name);

}  // namespace packdot
