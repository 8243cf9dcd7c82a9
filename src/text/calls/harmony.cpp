#include "text/calls/harmony.h"

#include <array>

#include "packdot/json.h"
#include "text/calls/marks.h"

namespace packdot::harmony {
namespace {

constexpr std::string_view kRecipient = "to=";
constexpr std::string_view kFunctions = "functions.";

/// The word after the last `mark`. The model now and then names a channel twice.
std::string_view word_after(std::string_view header, std::string_view mark) {
  const size_t found = header.rfind(mark);
  if (found == std::string_view::npos) return {};
  header.remove_prefix(found + mark.size());
  return header.substr(0, header.find_first_of(" \n<"));
}

}  // namespace

bool may_be_header(std::string_view text) {
  return std::ranges::any_of(
      std::array{kStart, kChannel, kMessage, kRecipient},
      [&](std::string_view mark) { return text.starts_with(mark) || mark.starts_with(text); });
}

Kind kind_of(std::string_view header, std::span<const Tool> tools) {
  const std::string_view recipient = word_after(header, kRecipient);
  if (!tools.empty() &&
      (recipient.starts_with(kFunctions) || std::ranges::count(tools, recipient, &Tool::name) > 0))
    return Kind::Call;
  return word_after(header, kChannel) == "analysis" ? Kind::Reasoning : Kind::Text;
}

ToolCall read_call(std::string_view message) {
  std::string_view name = word_after(calls::take_until(message, kMessage), kRecipient);
  calls::take_mark(name, kFunctions);
  const Json arguments(message, "the arguments");
  check(arguments.is(Json::Kind::Object), "the arguments are no object");
  return {"", std::string(calls::bare_name(name)), arguments.dump()};
}

}  // namespace packdot::harmony
