#include "text/chat_variables.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/check.h"
#include "packdot/utf8.h"
#include "text/chat_repairs.h"
#include "text/tool_syntax.h"

namespace packdot {
namespace {

/// Some templates spell a control token around the role, as in <|user|>. Any other role is text.
constexpr auto kUsualRoles =
    std::to_array<std::string_view>({"system", "developer", "user", "assistant", "model", "tool",
                                     "function", "ipython", "observation"});

constexpr std::u32string_view kBeforeTools =
    U"You can call these functions, each of which is given with the JSON schema of its arguments:\n"
    U"<tools>\n";
constexpr std::u32string_view kAfterTools =
    U"</tools>\n\nTo call one, write:\n<tool_call>\n"
    U"{\"name\": \"the function's name\", \"arguments\": {\"an argument\": \"its value\"}}\n"
    U"</tool_call>\nIts result will come between <tool_response> and </tool_response>.";

struct Turn {
  std::string role;
  jinja::Text content;
  jinja::Dict more;
};

jinja::Text verbatim(std::string_view text, std::string_view subject = "a message") {
  check_utf8(text, subject);
  return jinja::from_utf8(text, jinja::kVerbatim);
}

Json definition_of(const Tool& tool, bool always_described = false) {
  std::string function = R"("name": )" + Json::quote(tool.name);
  if (always_described || !tool.description.empty())
    function += R"(, "description": )" + Json::quote(tool.description);
  const Json parameters(
      tool.parameters.empty() ? R"({"type": "object", "properties": {}})" : tool.parameters,
      fmt::format("the schema of the tool {:.100}", tool.name));
  check(parameters.is(Json::Kind::Object), "{} must be an object", parameters.path());
  return {fmt::format(R"({{"type": "function", "function": {{{}, "parameters": {}}}}})", function,
                      parameters.dump()),
          "a tool"};
}

Json arguments_in(const ToolCall& call) {
  Json arguments(call.arguments.empty() ? "{}" : call.arguments,
                 fmt::format("the text of the arguments to {:.100}", call.name));
  check(arguments.is(Json::Kind::Object), "{} must be a JSON object", arguments.path());
  return arguments;
}

/// Mistral's templates refuse any but nine letters and digits.
jinja::Text id_for(std::string_view id, ToolSyntax syntax) {
  const bool mistral = syntax == ToolSyntax::Mistral || syntax == ToolSyntax::MistralList;
  if (!mistral || id.size() == 9) return verbatim(id);
  return verbatim(fmt::format("{:09x}", std::hash<std::string_view>()(id)).substr(0, 9));
}

jinja::List template_calls(std::span<const ToolCall> calls, ToolSyntax syntax) {
  jinja::List list;
  for (const ToolCall& call : calls) {
    const jinja::Dict function = {{U"name", verbatim(call.name)},
                                  {U"arguments", template_value(arguments_in(call))}};
    list.emplace_back(jinja::Dict{
        {U"id", id_for(call.id, syntax)}, {U"type", U"function"}, {U"function", function}});
  }
  return list;
}

jinja::Text written_calls(std::span<const ToolCall> calls, ToolSyntax syntax) {
  const CallSpelling& spelling = spelling_of(syntax);
  jinja::Text text = jinja::from_utf8(spelling.opener);
  for (const ToolCall& call : calls) {
    if (&call != calls.data()) text += jinja::from_utf8(spelling.separator);
    text += jinja::from_utf8(spelling.before_name) + verbatim(call.name) +
            jinja::from_utf8(spelling.after_name) + verbatim(arguments_in(call).dump()) +
            jinja::from_utf8(spelling.after_arguments);
  }
  return text + jinja::from_utf8(spelling.closer);
}

Turn turn_of(const ChatMessage& message, const ToolSupport& support) {
  Turn turn = {message.role, verbatim(message.content)};
  if (!message.reasoning.empty())
    turn.more.emplace_back(
        support.syntax == ToolSyntax::Harmony ? U"thinking" : U"reasoning_content",
        verbatim(message.reasoning));
  if (!message.name.empty()) turn.more.emplace_back(U"name", verbatim(message.name));
  if (!message.tool_call_id.empty())
    turn.more.emplace_back(U"tool_call_id", id_for(message.tool_call_id, support.syntax));
  if (message.tool_calls.empty()) return turn;
  if (support.calls) {
    turn.more.emplace_back(U"tool_calls", template_calls(message.tool_calls, support.syntax));
  } else {
    if (!turn.content.empty()) turn.content += U'\n';
    turn.content += written_calls(message.tool_calls, support.syntax);
  }
  return turn;
}

void describe_tools(std::span<const Tool> tools, std::string_view role, std::vector<Turn>& turns) {
  if (turns.empty() || turns[0].role != role) turns.insert(turns.begin(), {std::string(role)});
  jinja::Text& text = turns[0].content;
  text.append(text.empty() ? U"" : U"\n\n").append(kBeforeTools.data(), kBeforeTools.size());
  for (const Tool& tool : tools) text += verbatim(definition_of(tool).dump()) + U"\n";
  text.append(kAfterTools.data(), kAfterTools.size());
}

}  // namespace

jinja::Value template_value(const Json& json) {
  switch (json.kind()) {
    case Json::Kind::Null: return nullptr;
    case Json::Kind::Flag: return json.as<bool>();
    case Json::Kind::Number: {
      const std::string text = json.dump();
      int64_t whole = 0;
      const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), whole);
      if (stop == text.data() + text.size() && error == std::errc()) return whole;
      return json.as<double>();
    }
    case Json::Kind::Text: return verbatim(json.text());
    case Json::Kind::List: {
      jinja::List list;
      for (const Json& item : json.items()) list.push_back(template_value(item));
      return list;
    }
    case Json::Kind::Object: break;
  }
  jinja::Dict dict;
  for (const auto& [key, value] : json.fields())
    jinja::put(dict, verbatim(key), template_value(value));
  return dict;
}

jinja::Value template_tools(std::span<const Tool> tools, const ToolSupport& support) {
  if (tools.empty() || !support.definitions) return nullptr;
  jinja::List list;
  // gpt-oss's template fails on a tool that has no description.
  for (const Tool& tool : tools)
    list.push_back(template_value(definition_of(tool, support.syntax == ToolSyntax::Harmony)));
  return list;
}

jinja::List template_messages(std::span<const ChatMessage> messages, std::span<const Tool> tools,
                              const ToolSupport& support) {
  std::vector<Turn> turns;
  for (const ChatMessage& message : messages) {
    if (message.role != "tool" || support.results) {
      const bool harmony = support.syntax == ToolSyntax::Harmony && message.role == "assistant";
      turns.push_back(harmony ? turn_of(harmony_answer(message), support)
                              : turn_of(message, support));
      continue;
    }
    // The results of one answer's calls are one turn, since some templates want roles to alternate.
    if (turns.empty() || turns.back().role != "user") turns.push_back({"user"});
    jinja::Text& text = turns.back().content;
    text.append(text.empty() ? U"" : U"\n").append(U"<tool_response>\n");
    text.append(verbatim(message.content)).append(U"\n</tool_response>");
  }
  if (!tools.empty() && !support.definitions)
    describe_tools(tools, support.system ? "system" : "user", turns);

  jinja::List list;
  for (Turn& turn : turns) {
    const bool usual = std::ranges::count(kUsualRoles, turn.role) > 0;
    jinja::Dict message = {
        {U"role", usual ? jinja::from_utf8(turn.role) : verbatim(turn.role, "a message's role")},
        {U"content", std::move(turn.content)}};
    message.insert(message.end(), turn.more.begin(), turn.more.end());
    list.emplace_back(std::move(message));
  }
  return list;
}

}  // namespace packdot
