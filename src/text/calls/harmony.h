// The answers of gpt-oss. Each is a series of messages, whose headers name a channel or a function.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "packdot/tools.h"

namespace packdot::harmony {

constexpr std::string_view kChannel = "<|channel|>";
constexpr std::string_view kMessage = "<|message|>";
/// Of a message that is not the last.
constexpr std::string_view kEnd = "<|end|>";
constexpr std::string_view kStart = "<|start|>assistant";

// What follows kStart in the headers of reasoning, of a remark before a call, and of the text.
constexpr std::string_view kAnalysis = "<|channel|>analysis<|message|>";
constexpr std::string_view kCommentary = "<|channel|>commentary<|message|>";
constexpr std::string_view kFinal = "<|channel|>final<|message|>";

enum class Kind : uint8_t { Reasoning, Text, Call };

/// Whether a text begins as a header does, or may yet.
bool may_be_header(std::string_view text);
Kind kind_of(std::string_view header, std::span<const Tool> tools);
/// Reads a whole message, and throws an Error if it is malformed.
ToolCall read_call(std::string_view message);

}  // namespace packdot::harmony
