// Taking the text of a call apart. What is malformed is an Error.
#pragma once

#include <algorithm>
#include <string_view>

#include "core/check.h"

namespace packdot::calls {

inline std::string_view without_spaces(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

/// Takes the text up to `mark`, and the mark, from the front of `text`.
inline std::string_view take_until(std::string_view& text, std::string_view mark) {
  const size_t end = text.find(mark);
  check(end != std::string_view::npos, "{} is missing", mark);
  const std::string_view before = text.substr(0, end);
  text.remove_prefix(end + mark.size());
  return before;
}

inline bool take_mark(std::string_view& text, std::string_view mark) {
  text = without_spaces(text);
  if (!text.starts_with(mark)) return false;
  text.remove_prefix(mark.size());
  return true;
}

/// For the syntaxes that write a name without quotes, where any other text could pass for one.
inline std::string_view bare_name(std::string_view text) {
  text = without_spaces(text);
  check(!text.empty() && text.find_first_of("\n\"<{") == std::string_view::npos, "it is no name");
  return text;
}

/// Of arguments, which a reader follows by recursion.
constexpr int kMostDepth = 32;

}  // namespace packdot::calls
