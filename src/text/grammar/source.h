#pragma once

#include <cstddef>
#include <string_view>

namespace packdot {

inline constexpr size_t kMostGrammarBytes = 128 << 10;

/// Refuses a regular expression, or a grammar that also `has_strings`, which is too large or too
/// deep for xgrammar's parsers, since they recurse.
void check_source(std::string_view text, std::string_view subject, bool has_strings);

}  // namespace packdot
