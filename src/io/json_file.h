#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace packdot {

struct JsonLimits {
  size_t bytes = 16 << 20;
  size_t values = 1 << 20;  ///< each takes some 100 bytes once it is parsed
};

/// The largest vocabularies have 35 MB and two million values.
inline constexpr JsonLimits kTokenizerJsonLimits = {128 << 20, 1 << 23};

/// Refuses what passes the limits, and nesting deeper than 64, naming `source`.
void check_json_limits(std::string_view text, std::string_view source);

/// Skips a byte-order mark. NaN and Infinity, which Python writes, become strings. Refuses bad
/// syntax, and what check_json_limits does.
nlohmann::json parse_json(std::string_view text, std::string_view source,
                          const JsonLimits& limits = {});

/// The same for a file, which must hold an object.
nlohmann::json read_json_file(const std::filesystem::path& path, const JsonLimits& limits = {});

}  // namespace packdot
