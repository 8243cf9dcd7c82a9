// The names of split GGUF files: <stem>-00001-of-00003.gguf and so on.
#pragma once

#include <fmt/format.h>

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace packdot {

struct SplitName {
  std::string stem;
  int64_t index = 0;  ///< from 0
  int64_t count = 0;

  std::string part(int64_t part_index) const {
    return fmt::format("{}-{:05}-of-{:05}.gguf", stem, part_index + 1, count);
  }

  static std::optional<SplitName> parse(std::string_view path) {
    constexpr size_t kSuffix = std::string_view("-00001-of-00003.gguf").size();
    if (path.size() < kSuffix) return std::nullopt;
    SplitName name{std::string(path.substr(0, path.size() - kSuffix))};
    const char* suffix = path.data() + name.stem.size();
    std::from_chars(suffix + 1, suffix + 6, name.index);
    std::from_chars(suffix + 10, suffix + 15, name.count);
    --name.index;
    const bool valid = name.index >= 0 && name.index < name.count && name.part(name.index) == path;
    return valid ? std::optional(name) : std::nullopt;
  }
};

}  // namespace packdot
