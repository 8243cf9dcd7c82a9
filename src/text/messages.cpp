#include "core/json_fields.h"
#include "io/input_file.h"
#include "io/json_file.h"
#include "packdot/chat.h"

namespace packdot {
namespace {

std::string text_of_parts(const nlohmann::json& parts) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Fields part(parts[i]);
    const std::string type = part.text("type");
    check(type == "text", "content of the type {:.100} is not supported, only text", type);
    text.append(i == 0 ? "" : "\n").append(part.text("text"));
  }
  return text;
}

ChatMessage parse_message(const nlohmann::json& message) {
  check(message.contains("role") && message.contains("content") && message.size() == 2,
        R"(it must have just a "role" and a "content")");
  const Fields fields(message);
  const nlohmann::json& content = message["content"];
  return {fields.text("role"),
          content.is_array() ? text_of_parts(content) : fields.text("content")};
}

}  // namespace

std::vector<ChatMessage> parse_messages(std::string_view json, std::string_view source) {
  const nlohmann::json list = parse_json(json, source);
  check(list.is_array(), "{} does not hold a JSON list of messages", source);
  std::vector<ChatMessage> messages;
  for (const nlohmann::json& message : list) {
    messages.push_back(about(fmt::format("message {} of {}", messages.size() + 1, source),
                             [&] { return parse_message(message); }));
  }
  return messages;
}

}  // namespace packdot
