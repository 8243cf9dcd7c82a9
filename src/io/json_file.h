#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace packdot {

/// Skips a byte-order mark. Refuses bad syntax, more than 128 MiB and nesting deeper than 64,
/// naming `source`.
nlohmann::json parse_json(std::string_view text, std::string_view source);

/// The same for a file, which must hold an object.
nlohmann::json read_json_file(const std::filesystem::path& path);

}  // namespace packdot
