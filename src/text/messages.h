#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <vector>

#include "packdot/chat.h"

namespace packdot {

/// Reads messages in OpenAI's form. A content may be a list of text parts, which newlines join.
std::vector<ChatMessage> parse_messages(const nlohmann::json& list, std::string_view source);

}  // namespace packdot
