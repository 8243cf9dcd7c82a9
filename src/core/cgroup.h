#pragma once

#include <filesystem>
#include <optional>

namespace packdot {

/// How many cores' worth of time Linux's control groups, of version 1 or 2, allow this process.
/// `root` is the folder that holds proc and sys. Files that cannot be read set no limit.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace packdot
