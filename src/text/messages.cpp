// Conversations and their settings in OpenAI's JSON.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/check.h"
#include "io/input_file.h"
#include "packdot/chat.h"
#include "text/efforts.h"

namespace packdot {
namespace {

/// Clients send an answer back with the last four as they got them.
constexpr auto kMessageKeys = std::to_array<std::string_view>(
    {"role", "content", "reasoning_content", "reasoning", "tool_calls", "tool_call_id", "name",
     "refusal", "annotations", "parsed", "cache_control"});

std::string text_or_none(const Json& value) { return value ? value.text() : ""; }

std::string content_of(const Json& content) {
  if (!content.is(Json::Kind::List)) return content.text();
  std::vector<std::string> texts;
  for (const Json& part : content.items()) {
    const std::string type = part["type"].text();
    check(type == "text", "content of the type {:.100} is not supported, only text", type);
    texts.push_back(part["text"].text());
  }
  return fmt::format("{}", fmt::join(texts, "\n"));
}

Json function_of(const Json& holder) {
  const std::string type = holder["type"].maybe<std::string>().value_or("function");
  check(type == "function", "tools of the type {:.100} are not supported, only functions", type);
  return holder["function"] ? holder["function"] : holder;
}

ChatMessage read_message(const Json& given) {
  for (const auto& [key, value] : given.fields()) {
    if (std::ranges::count(kMessageKeys, key) > 0) continue;
    check(!value || value.dump() == "{}", "its field {:.100} is not supported", key);
  }
  ChatMessage message = {
      .role = given["role"].text(),
      .reasoning = text_or_none(given[given["reasoning"] ? "reasoning" : "reasoning_content"]),
      .tool_call_id = text_or_none(given["tool_call_id"]),
      .name = text_or_none(given["name"])};
  for (const Json& call : given["tool_calls"].items()) {
    const Json function = function_of(call);
    const Json arguments = function["arguments"];
    message.tool_calls.push_back(
        {text_or_none(call["id"]), function["name"].text(),
         arguments.is(Json::Kind::Object) ? arguments.dump() : text_or_none(arguments)});
  }
  // An answer that only reasoned or called has none.
  if (given["content"] || (message.tool_calls.empty() && message.reasoning.empty()))
    message.content = content_of(given["content"]);
  return message;
}

void read_tool_choice(const Json& choice, ChatOptions& options) {
  if (choice.is(Json::Kind::Object)) {
    options.required_tool = function_of(choice)["name"].text();
    return;
  }
  const std::string word = choice.maybe<std::string>().value_or("auto");
  if (word == "none") options.tool_choice = ToolChoice::None;
  if (word == "required") options.tool_choice = ToolChoice::Required;
  check(word == "auto" || options.tool_choice != ToolChoice::Auto,
        R"(tool_choice must be "auto", "none", "required" or a function)");
}

}  // namespace

std::vector<ChatMessage> parse_messages(std::string_view json, std::string_view source) {
  const Json list(json, source);
  check(list.is(Json::Kind::List), "{} does not hold a JSON list of messages", source);
  return read_messages(list);
}

std::vector<ChatMessage> read_messages(const Json& list) {
  std::vector<ChatMessage> messages;
  const std::string source = list.path();
  check(static_cast<bool>(list), "{} is missing", source);
  for (const Json& message : list.items()) {
    messages.push_back(about(fmt::format("message {} of {}", messages.size() + 1, source),
                             [&] { return read_message(message); }));
  }
  return messages;
}

std::vector<Tool> read_tools(const Json& list) {
  std::vector<Tool> tools;
  for (const Json& tool : list.items()) {
    const Json function = function_of(tool);
    tools.push_back({function["name"].text(), text_or_none(function["description"]),
                     function["parameters"] ? function["parameters"].dump() : "",
                     function["strict"].maybe<bool>().value_or(false)});
  }
  return tools;
}

Grammar read_response_format(const Json& format) {
  const std::string type = format ? format["type"].text() : "text";
  if (type == "text") return {};
  if (type == "regex") return {Grammar::Kind::Regex, format["pattern"].text()};
  if (type == "grammar") return {Grammar::Kind::Ebnf, format["grammar"].text()};
  const Json schema = (format["json_schema"] ? format["json_schema"] : format)["schema"];
  if (type == "json_object" && !schema) return {Grammar::Kind::JsonObject};
  if (type != "json_object" && type != "json_schema")
    fail("{} must be text, json_object, json_schema, regex or grammar", format["type"].path());
  if (!schema) fail("{} is missing", schema.path());
  return {Grammar::Kind::JsonSchema, schema.dump()};
}

void set_reasoning_effort(ChatOptions& options, std::string_view effort) {
  check(effort == "none" || std::ranges::count(kEfforts, effort) > 0,
        "the reasoning effort must be one of none, {}", fmt::join(kEfforts, ", "));
  options.enable_thinking = effort != "none";
  if (effort != "none") options.reasoning_effort = effort;
}

ChatOptions read_chat_options(const Json& request) {
  ChatOptions options = {
      .add_generation_prompt = request["add_generation_prompt"].maybe<bool>().value_or(true),
      .tools = read_tools(request["tools"]),
      .parallel_calls = request["parallel_tool_calls"].maybe<bool>().value_or(true),
      .grammar = read_response_format(request["response_format"])};
  read_tool_choice(request["tool_choice"], options);
  if (const Json effort = request["reasoning_effort"]) set_reasoning_effort(options, effort.text());
  if (const Json variables = request["chat_template_kwargs"]) options.variables = variables.dump();
  return options;
}

}  // namespace packdot
