// How each family spells its tool calls, for writing, constraining and reading them.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "packdot/tools.h"

namespace packdot {

/// The marks around Gemma 4's reasoning.
constexpr std::string_view kGemmaOpener = "<|channel>thought";
constexpr std::string_view kGemmaCloser = "<channel|>";

/// The text around the names and arguments of some calls, in the order of the fields.
struct CallSpelling {
  std::string_view opener;
  std::string_view before_name;
  std::string_view after_name;
  std::string_view after_arguments;
  std::string_view separator;
  std::string_view closer;

  /// What tells a reader that calls begin. Empty if only the start of a message does.
  std::string_view first_mark;
  /// What ends one. Empty if they go on to the end of the answer.
  std::string_view last_mark;
  /// Granite 3.1 writes this in place of the first mark that its template names.
  std::string_view other_mark;
};

const CallSpelling& spelling_of(ToolSyntax syntax);

/// Which one a chat template teaches, if any that is known.
std::optional<ToolSyntax> tool_syntax_of(std::string_view template_source);

/// Reads what lies between the two marks, and gives each call an id. Nothing if it is malformed.
std::vector<ToolCall> read_calls(std::string_view text, const AnswerFormat& format);

}  // namespace packdot
