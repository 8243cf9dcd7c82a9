// Calls whose arguments are JSON.
#include "packdot/json.h"
#include "text/calls/marks.h"
#include "text/calls/readers.h"

namespace packdot::calls {
namespace {

std::string arguments_of(const Json& given) {
  // Some models quote the object, as OpenAI's API does.
  const Json arguments = given.is(Json::Kind::Text) ? Json(given.text(), "the arguments") : given;
  check(!arguments || arguments.is(Json::Kind::Object), "the arguments are no object");
  return arguments ? arguments.dump() : "{}";
}

}  // namespace

std::vector<ToolCall> read_json(std::string_view text) {
  const Json all(text, "the call");
  std::vector<ToolCall> calls;
  for (const Json& call : all.is(Json::Kind::List) ? all.items() : std::vector{all}) {
    calls.push_back({"", call["name"].text(),
                     arguments_of(call[call["arguments"] ? "arguments" : "parameters"])});
  }
  return calls;
}

/// The mark may also lie in a string, so a call ends at the first one before which it is whole.
std::vector<ToolCall> read_mistral(std::string_view text) {
  std::vector<ToolCall> calls;
  while (!text.empty()) {
    const std::string_view head = take_until(text, kMistralArguments);
    size_t end = text.find(kMistralCalls);
    while (end != std::string_view::npos && !Json::parse(text.substr(0, end)))
      end = text.find(kMistralCalls, end + 1);
    calls.push_back({"", std::string(without_spaces(head.substr(0, head.find("[CALL_ID]")))),
                     arguments_of(Json(text.substr(0, end), "the arguments"))});
    text = end == std::string_view::npos ? "" : text.substr(end + kMistralCalls.size());
  }
  return calls;
}

}  // namespace packdot::calls
