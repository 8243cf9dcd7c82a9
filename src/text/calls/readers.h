// Each reads what lies between the marks of a call, and throws an Error if that is malformed.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "packdot/tools.h"

namespace packdot::calls {

constexpr std::string_view kMistralCalls = "[TOOL_CALLS]";
constexpr std::string_view kMistralArguments = "[ARGS]";
constexpr std::string_view kGemmaQuote = R"(<|"|>)";
constexpr std::string_view kMiniMaxMark = "]<]minimax[>[";

std::vector<ToolCall> read_json(std::string_view text);
std::vector<ToolCall> read_mistral(std::string_view text);
ToolCall read_gemma(std::string_view text);

// These take the types of arguments from the schemas of `tools`.
ToolCall read_xml(std::string_view text, std::span<const Tool> tools);
ToolCall read_glm(std::string_view text, std::span<const Tool> tools);
std::vector<ToolCall> read_minimax(std::string_view text, std::span<const Tool> tools);

}  // namespace packdot::calls
