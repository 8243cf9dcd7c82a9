#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "core/check.h"

namespace packdot {

/// Refuses a language model of another family, by its name in GGUF or in config.json.
inline void check_architecture(std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames = {"llama", "qwen2", "qwen3"};
  check(std::ranges::count(kNames, name) > 0,
        "the architecture {} is not supported, only llama, qwen2 and qwen3", name.substr(0, 100));
}

}  // namespace packdot
