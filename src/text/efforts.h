#pragma once

#include <array>
#include <string_view>

namespace packdot {

/// OpenAI's and Anthropic's words for how much a model reasons, from the least.
inline constexpr auto kEfforts =
    std::to_array<std::string_view>({"minimal", "low", "medium", "high", "xhigh", "max"});

}  // namespace packdot
