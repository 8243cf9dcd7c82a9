#include "text/tool_syntax.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>

#include "core/check.h"
#include "packdot/json.h"

namespace packdot {
namespace {

constexpr std::string_view kMistralCalls = "[TOOL_CALLS]";
constexpr std::string_view kMistralArguments = "[ARGS]";

constexpr std::array<CallSpelling, 6> kSpellings = {{
    {"", "<tool_call>\n{\"name\": \"", R"(", "arguments": )", "}\n</tool_call>", "\n", "",
     "<tool_call>", "</tool_call>"},
    {"", "<tool_call>\n<function=", ">\n", "\n</function>\n</tool_call>", "\n", "", "<tool_call>",
     "</tool_call>"},
    {"<|tool_call|>[", R"({"name": ")", R"(", "arguments": )", "}", ", ", "]", "<|tool_call|>", "",
     "<tool_call>"},
    {"[TOOL_CALLS][", R"({"name": ")", R"(", "arguments": )", "}", ", ", "]", kMistralCalls},
    {"", kMistralCalls, kMistralArguments, "", "", "", kMistralCalls},
    {"", R"({"name": ")", R"(", "parameters": )", "}"},
}};

std::string_view without_spaces(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

/// Takes the text up to `mark`, and the mark, from the front of `text`.
std::string_view take_until(std::string_view& text, std::string_view mark) {
  const size_t end = text.find(mark);
  check(end != std::string_view::npos, "{} is missing", mark);
  const std::string_view before = text.substr(0, end);
  text.remove_prefix(end + mark.size());
  return before;
}

bool take_mark(std::string_view& text, std::string_view mark) {
  text = without_spaces(text);
  if (!text.starts_with(mark)) return false;
  text.remove_prefix(mark.size());
  return true;
}

std::string arguments_of(const Json& given) {
  // Some models quote the object, as OpenAI's API does.
  const Json arguments = given.is(Json::Kind::Text) ? Json(given.text(), "the arguments") : given;
  check(!arguments || arguments.is(Json::Kind::Object), "the arguments are no object");
  return arguments ? arguments.dump() : "{}";
}

std::vector<ToolCall> read_json_calls(std::string_view text) {
  const Json all(text, "the call");
  std::vector<ToolCall> calls;
  for (const Json& call : all.is(Json::Kind::List) ? all.items() : std::vector{all}) {
    calls.push_back({"", call["name"].text(),
                     arguments_of(call[call["arguments"] ? "arguments" : "parameters"])});
  }
  return calls;
}

/// The mark may also lie in a string, so a call ends at the first one before which it is whole.
std::vector<ToolCall> read_mistral_calls(std::string_view text) {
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

/// Whether a schema names a type, as its own or as that of an alternative.
bool has_type(const Json& schema, const Json& root, std::string_view type, int depth = 0) {
  if (!schema.is(Json::Kind::Object) || depth > 4) return false;
  if (schema["type"].dump().find(Json::quote(type)) != std::string::npos) return true;
  const auto is_text = [](const Json& value) { return value.is(Json::Kind::Text); };
  if (type == "string" &&
      (is_text(schema["const"]) || std::ranges::any_of(schema["enum"].items(), is_text)))
    return true;
  std::vector<Json> parts = schema[schema["anyOf"] ? "anyOf" : "oneOf"].items();
  if (const std::string target = schema["$ref"].maybe<std::string>().value_or(""); !target.empty())
    parts = {root[root["$defs"] ? "$defs" : "definitions"][target.substr(target.rfind('/') + 1)]};
  return std::ranges::any_of(
      parts, [&](const Json& part) { return has_type(part, root, type, depth + 1); });
}

/// Strings have no quotes here, so only the schema tells "1" from 1.
std::string typed_value(std::string_view text, const Json& schema, const Json& root) {
  // Templates write flags and nulls as Python does.
  std::string_view plain = without_spaces(text);
  for (const auto& [python, json] :
       {std::pair("True", "true"), {"False", "false"}, {"None", "null"}}) {
    if (plain == python) plain = json;
  }
  const std::optional<Json> value = Json::parse(plain);
  const bool is_null = plain == "null" && has_type(schema, root, "null");
  return value && (is_null || !has_type(schema, root, "string")) ? value->dump()
                                                                 : Json::quote(text);
}

ToolCall read_xml_call(std::string_view text, std::span<const Tool> tools) {
  check(take_mark(text, "<function="), "the function is missing");
  const std::string name(take_until(text, ">"));
  const auto tool = std::ranges::find(tools, name, &Tool::name);
  const Json schema(tool == tools.end() || tool->parameters.empty() ? "{}" : tool->parameters,
                    "it");
  std::vector<std::string> fields;
  while (take_mark(text, "<parameter=")) {
    const std::string_view key = take_until(text, ">");
    std::string_view value = take_until(text, "</parameter>");
    if (value.starts_with('\n')) value.remove_prefix(1);
    if (value.ends_with('\n')) value.remove_suffix(1);
    fields.push_back(Json::quote(key) + ": " +
                     typed_value(value, schema["properties"][key], schema));
  }
  check(take_mark(text, "</function>") && text.empty(), "the function is not closed");
  return {"", name, fmt::format("{{{}}}", fmt::join(fields, ", "))};
}

}  // namespace

const CallSpelling& spelling_of(ToolSyntax syntax) {
  return kSpellings.at(static_cast<size_t>(syntax));
}

std::optional<ToolSyntax> tool_syntax_of(std::string_view template_source) {
  const auto has = [&](std::string_view mark) {
    return template_source.find(mark) != std::string_view::npos;
  };
  if (has("<tool_call>") && has("<parameter=")) return ToolSyntax::Xml;
  if (has("<tool_call>") && has("arguments") && !has("<arg_key>")) return ToolSyntax::Json;
  if (has("<|tool_call|>")) return ToolSyntax::Granite;
  if (has(kMistralCalls))
    return has(kMistralArguments) ? ToolSyntax::Mistral : ToolSyntax::MistralList;
  if (has("<|start_header_id|>") && has(R"("parameters": )")) return ToolSyntax::Llama;
  return std::nullopt;
}

std::vector<ToolCall> read_calls(std::string_view text, const AnswerFormat& format) {
  std::vector<ToolCall> calls;
  try {
    calls = format.syntax == ToolSyntax::Xml       ? std::vector{read_xml_call(text, format.tools)}
            : format.syntax == ToolSyntax::Mistral ? read_mistral_calls(text)
                                                   : read_json_calls(text);
  } catch (const Error&) {
    return {};
  }
  std::random_device random;
  for (ToolCall& call : calls) {
    // Without a mark, only its name tells a call from an answer in JSON.
    const bool known = std::ranges::count(format.tools, call.name, &Tool::name) > 0;
    if (!known && spelling_of(format.syntax).first_mark.empty()) return {};
    call.id = fmt::format("call_{:08x}{:08x}{:08x}", random(), random(), random());
  }
  return calls;
}

}  // namespace packdot
