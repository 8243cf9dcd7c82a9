// Calls whose arguments are elements, as in XML.
#include <fmt/ranges.h>

#include "packdot/json.h"
#include "text/calls/marks.h"
#include "text/calls/readers.h"

namespace packdot::calls {
namespace {

/// A part of a tool's schema, with its references and alternatives followed.
class Shape {
 public:
  Shape(std::span<const Tool> tools, std::string_view name) : root_("{}", "the schema") {
    const auto tool = std::ranges::find(tools, name, &Tool::name);
    if (tool != tools.end() && !tool->parameters.empty())
      root_ = Json(tool->parameters, "the schema");
    add(root_);
  }

  Shape property(std::string_view key) const {
    Shape part(root_);
    for (const Json& schema : alternatives_)
      part.add(schema["properties"][key] ? schema["properties"][key]
                                         : schema["additionalProperties"]);
    return part;
  }

  Shape item(size_t index) const {
    Shape part(root_);
    for (const Json& schema : alternatives_) {
      const std::vector<Json> first = schema["prefixItems"].items();
      part.add(index < first.size() ? first[index] : schema["items"]);
    }
    return part;
  }

  bool may_be(std::string_view type) const {
    const auto is_text = [](const Json& value) { return value.is(Json::Kind::Text); };
    return (type == "string" && std::ranges::any_of(listed(), is_text)) ||
           std::ranges::any_of(alternatives_, [&](const Json& schema) {
             return schema["type"].dump().find(Json::quote(type)) != std::string::npos;
           });
  }

  bool has_pattern() const {
    return std::ranges::any_of(
        alternatives_, [](const Json& schema) { return schema["pattern"] || schema["format"]; });
  }

  /// The values that an enum or a const names.
  std::vector<Json> listed() const {
    std::vector<Json> values;
    for (const Json& schema : alternatives_) {
      std::ranges::move(schema["enum"].items(), std::back_inserter(values));
      if (schema["const"]) values.push_back(schema["const"]);
    }
    return values;
  }

 private:
  explicit Shape(Json root) : root_(std::move(root)) {}

  void add(const Json& schema, int depth = 0) {
    // References may form a cycle.
    constexpr size_t kMostAlternatives = 256;
    if (!schema.is(Json::Kind::Object) || depth > 4 || alternatives_.size() == kMostAlternatives)
      return;
    alternatives_.push_back(schema);
    for (const Json& part : schema[schema["anyOf"]   ? "anyOf"
                                   : schema["oneOf"] ? "oneOf"
                                                     : "allOf"]
                                .items())
      add(part, depth + 1);
    if (const std::string target = schema["$ref"].maybe<std::string>().value_or("");
        !target.empty())
      add(root_[root_["$defs"] ? "$defs" : "definitions"][target.substr(target.rfind('/') + 1)],
          depth + 1);
  }

  Json root_;
  std::vector<Json> alternatives_;
};

/// Strings have no quotes here, so only the schema tells "1" from 1.
std::string typed_value(std::string_view text, const Shape& shape) {
  // A grammar allows white space around a value that is listed, or has a pattern.
  if (shape.has_pattern()) text = without_spaces(text);
  for (const std::string_view given : {text, without_spaces(text)}) {
    for (const Json& value : shape.listed()) {
      if ((value.is(Json::Kind::Text) ? value.text() : value.dump()) == given) return value.dump();
    }
  }
  // Templates write flags and nulls as Python does.
  std::string_view plain = without_spaces(text);
  for (const auto& [python, json] :
       {std::pair("True", "true"), {"False", "false"}, {"None", "null"}}) {
    if (plain == python) plain = json;
  }
  const std::optional<Json> value = Json::parse(plain);
  const bool is_null = plain == "null" && shape.may_be("null");
  return value && (is_null || !shape.may_be("string")) ? value->dump() : Json::quote(text);
}

std::string braced(const std::vector<std::string>& fields) {
  return fmt::format("{{{}}}", fmt::join(fields, ", "));
}

/// The name of the next of MiniMax's tags, which has a slash if it closes an element.
std::string_view take_tag(std::string_view& text) {
  check(take_mark(text, kMiniMaxMark) && take_mark(text, "<"), "a tag is missing");
  return take_until(text, ">");
}

/// Takes what follows the opening tag of an element, and gives its value as JSON.
std::string take_element(std::string_view& text, std::string_view name, const Shape& shape,
                         int depth) {
  check(depth <= kMostDepth, "the arguments nest too deeply");
  const std::string_view content = text.substr(0, text.find(kMiniMaxMark));
  text.remove_prefix(content.size());
  std::string_view tag = take_tag(text);
  const bool blank = without_spaces(content).empty();
  const bool leaf = tag.starts_with('/');
  check(blank || leaf, "an element has both text and elements");
  const bool list = depth > 0 && (leaf || tag == "item") &&
                    (shape.may_be("array") || (!leaf && !shape.may_be("object")));

  std::vector<std::string> parts;
  for (; !tag.starts_with('/'); tag = take_tag(text)) {
    const std::string value =
        take_element(text, tag, list ? shape.item(parts.size()) : shape.property(tag), depth + 1);
    parts.push_back(list ? value : Json::quote(tag) + ": " + value);
  }
  check(tag.substr(1) == name, "an element is not closed");
  const bool empty = blank && !shape.may_be("string") && (list || shape.may_be("object"));
  if (leaf && !empty && !(blank && depth == 0)) return typed_value(content, shape);
  return list ? fmt::format("[{}]", fmt::join(parts, ", ")) : braced(parts);
}

}  // namespace

ToolCall read_xml(std::string_view text, std::span<const Tool> tools) {
  check(take_mark(text, "<function="), "the function is missing");
  const std::string name(take_until(text, ">"));
  const Shape shape(tools, name);
  std::vector<std::string> fields;
  while (take_mark(text, "<parameter=")) {
    const std::string_view key = take_until(text, ">");
    std::string_view value = take_until(text, "</parameter>");
    if (value.starts_with('\n')) value.remove_prefix(1);
    if (value.ends_with('\n')) value.remove_suffix(1);
    fields.push_back(Json::quote(key) + ": " + typed_value(value, shape.property(key)));
  }
  check(take_mark(text, "</function>") && text.empty(), "the function is not closed");
  return {"", name, braced(fields)};
}

ToolCall read_glm(std::string_view text, std::span<const Tool> tools) {
  const std::string_view head = text.substr(0, text.find("<arg_key>"));
  text.remove_prefix(head.size());
  const std::string name(bare_name(head));
  const Shape shape(tools, name);
  std::vector<std::string> fields;
  while (take_mark(text, "<arg_key>")) {
    const std::string_view key = take_until(text, "</arg_key>");
    check(take_mark(text, "<arg_value>"), "a value is missing");
    fields.push_back(Json::quote(key) + ": " +
                     typed_value(take_until(text, "</arg_value>"), shape.property(key)));
  }
  check(text.empty(), "text follows the arguments");
  return {"", name, braced(fields)};
}

std::vector<ToolCall> read_minimax(std::string_view text, std::span<const Tool> tools) {
  std::vector<ToolCall> all;
  while (take_mark(text, kMiniMaxMark)) {
    check(take_mark(text, R"(<invoke name=")"), "the function is missing");
    const std::string name(take_until(text, R"(">)"));
    const Json arguments(take_element(text, "invoke", Shape(tools, name), 0), "the arguments");
    check(arguments.is(Json::Kind::Object), "the arguments are no object");
    all.push_back({"", name, arguments.dump()});
  }
  check(text.empty(), "text follows the calls");
  return all;
}

}  // namespace packdot::calls
