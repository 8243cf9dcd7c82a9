#include "text/grammar/structure.h"

#include <fmt/ranges.h>

#include "core/check.h"
#include "packdot/json.h"
#include "packdot/utf8.h"
#include "text/grammar/schema.h"
#include "text/grammar/source.h"

namespace packdot::structure {
namespace {

/// In a row. Without a limit, a model that wants to write something else writes them for ever.
constexpr int kMostSpaces = 24;

std::string schema_format(std::string_view schema, std::string_view style, bool sorted = false) {
  check(schema.size() <= kMostGrammarBytes, "the schema has more than {} KiB",
        kMostGrammarBytes >> 10);
  return fmt::format(
      R"({{"type": "json_schema", "style": "{}", "max_whitespace_cnt": {}, "json_schema": {}}})",
      style, kMostSpaces, enforceable_schema(Json(schema, "the schema"), sorted));
}

std::string joined(std::string_view type, const std::vector<std::string>& parts) {
  return fmt::format(R"({{"type": "{}", "elements": [{}]}})", type, fmt::join(parts, ", "));
}

}  // namespace

std::string of(const Grammar& grammar) {
  switch (grammar.kind) {
    case Grammar::Kind::None: return R"({"type": "any_text"})";
    case Grammar::Kind::JsonObject: return schema_format(R"({"type": "object"})", "json");
    case Grammar::Kind::JsonSchema: return schema_format(grammar.text, "json");
    case Grammar::Kind::Regex:
      check_source(grammar.text, "the regular expression", false);
      return fmt::format(R"({{"type": "regex", "pattern": {}}})", Json::quote(grammar.text));
    case Grammar::Kind::Ebnf:
      check_source(grammar.text, "the grammar", true);
      return fmt::format(R"({{"type": "grammar", "grammar": {}}})",
                         Json::quote(without_mark(grammar.text)));
    case Grammar::Kind::Structure: return grammar.text;
  }
  fail("there is no such kind of grammar");
}

std::string arguments(std::string_view schema, ToolSyntax syntax) {
  switch (syntax) {
    case ToolSyntax::Xml: return schema_format(schema, "qwen_xml");
    case ToolSyntax::Glm: return schema_format(schema, "glm_xml");
    case ToolSyntax::MiniMax: return schema_format(schema, "minimax_m3_xml");
    // Its template sorts them, so in any other order the model would pass over optional ones.
    case ToolSyntax::Gemma: return schema_format(schema, "gemma", true);
    default: return schema_format(schema, "json");
  }
}

std::string literal(std::string_view text) {
  return fmt::format(R"({{"type": "const_string", "value": {}}})", Json::quote(text));
}

std::string text_without(std::string_view mark, std::string_view other) {
  return fmt::format(R"({{"type": "any_text", "excludes": [{}{}]}})", Json::quote(mark),
                     other.empty() ? "" : ", " + Json::quote(other));
}

std::string sequence(const std::vector<std::string>& parts) { return joined("sequence", parts); }

std::string any_of(const std::vector<std::string>& parts) { return joined("or", parts); }

std::string optional(std::string_view part) {
  return fmt::format(R"({{"type": "optional", "content": {}}})", part);
}

std::string repeated(std::string_view part) {
  return fmt::format(R"({{"type": "star", "content": {}}})", part);
}

}  // namespace packdot::structure
