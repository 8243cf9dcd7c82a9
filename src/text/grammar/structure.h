// Builds the JSON of xgrammar's structural tags, in which grammars of several kinds combine.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "packdot/grammar.h"
#include "packdot/tools.h"

namespace packdot::structure {

/// Refuses a grammar beyond the limits, and what xgrammar would leave out of a schema in silence.
std::string of(const Grammar& grammar);
/// The same for the schema of a tool, whose arguments are written in that syntax.
std::string arguments(std::string_view schema, ToolSyntax syntax);
/// Refuses a structure that xgrammar cannot enforce whole, without compiling it.
void check_enforceable(std::string_view structure);

std::string literal(std::string_view text);
std::string text_without(std::string_view mark, std::string_view other = {});
std::string sequence(const std::vector<std::string>& parts);
std::string any_of(const std::vector<std::string>& parts);
std::string optional(std::string_view part);
std::string repeated(std::string_view part);  ///< any number of times

}  // namespace packdot::structure
