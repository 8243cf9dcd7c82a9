// Gemma 4's calls: JSON with bare keys, and with strings that lie unescaped between two marks.
#include <fmt/ranges.h>

#include "packdot/json.h"
#include "text/calls/marks.h"
#include "text/calls/readers.h"

namespace packdot::calls {
namespace {

/// As JSON, if one comes next. The model now and then writes ordinary quotes.
std::optional<std::string> take_gemma_string(std::string_view& text) {
  if (take_mark(text, kGemmaQuote)) return Json::quote(take_until(text, kGemmaQuote));
  if (take_mark(text, "'")) return Json::quote(take_until(text, "'"));
  if (!text.starts_with('"')) return std::nullopt;
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  const std::string_view quoted = text.substr(0, end + 1);
  text.remove_prefix(quoted.size());
  return std::string(quoted);
}

std::string take_gemma_key(std::string_view& text) {
  const std::optional<std::string> quoted = take_gemma_string(text);
  const std::string_view bare = without_spaces(take_until(text, ":"));
  check(quoted.has_value() == bare.empty(), "a key is malformed");
  return quoted.value_or(Json::quote(bare));
}

std::string take_gemma_value(std::string_view& text, int depth) {
  check(depth <= kMostDepth, "the arguments nest too deeply");
  if (const std::optional<std::string> string = take_gemma_string(text)) return *string;
  const bool object = take_mark(text, "{");
  if (!object && !take_mark(text, "[")) {
    const std::string_view word = text.substr(0, text.find_first_of(",]} \n"));
    text.remove_prefix(word.size());
    // Earlier templates write null as Python does.
    return word == "None" ? "null" : Json(word, "a value").dump();
  }
  const std::string_view closer = object ? "}" : "]";
  std::vector<std::string> parts;
  while (!take_mark(text, closer)) {
    check(parts.empty() || take_mark(text, ","), "a comma is missing");
    const std::string key = object ? take_gemma_key(text) + ": " : "";
    parts.push_back(key + take_gemma_value(text, depth + 1));
  }
  return fmt::format("{}{}{}", object ? '{' : '[', fmt::join(parts, ", "), closer);
}

}  // namespace

ToolCall read_gemma(std::string_view text) {
  check(take_mark(text, "call:"), "the function is missing");
  const std::string_view head = text.substr(0, text.find('{'));
  text.remove_prefix(head.size());
  const Json arguments(take_gemma_value(text, 0), "the arguments");
  check(without_spaces(text).empty(), "text follows the arguments");
  return {"", std::string(bare_name(head)), arguments.dump()};
}

}  // namespace packdot::calls
