#include "text/chat_grammar.h"

#include <algorithm>

#include "core/check.h"
#include "io/input_file.h"
#include "text/grammar/structure.h"
#include "text/tool_syntax.h"

namespace packdot {
namespace {

std::string arguments_structure(const Tool& tool, ToolSyntax syntax) {
  const auto of = [&](const std::string& schema) {
    return syntax == ToolSyntax::Xml ? structure::xml_parameters(schema)
                                     : structure::of({Grammar::Kind::JsonSchema, schema});
  };
  if (tool.parameters.empty() || tool.parameters == "{}")
    return of(R"({"type": "object", "properties": {}})");
  try {
    return about("the tool " + tool.name, [&] { return of(tool.parameters); });
  } catch (const Error&) {
    if (tool.strict) throw;
    return of(R"({"type": "object"})");
  }
}

std::string calls_structure(const AnswerFormat& format, const ChatOptions& options) {
  using namespace structure;
  const CallSpelling& spelling = spelling_of(format.syntax);
  const auto around = [](const std::string& before, const std::string& middle,
                         std::string_view after) {
    std::vector<std::string> parts = {middle};
    if (!before.empty()) parts.insert(parts.begin(), literal(before));
    if (!after.empty()) parts.push_back(literal(after));
    return sequence(parts);
  };
  std::vector<std::string> each;
  for (const Tool& tool : format.tools) {
    if (!options.required_tool.empty() && tool.name != options.required_tool) continue;
    each.push_back(
        around(fmt::format("{}{}{}", spelling.before_name, tool.name, spelling.after_name),
               arguments_structure(tool, format.syntax), spelling.after_arguments));
  }
  std::string calls = any_of(each);
  if (options.parallel_calls && options.required_tool.empty() && !spelling.first_mark.empty())
    calls = sequence({calls, repeated(around(std::string(spelling.separator), calls, ""))});
  return around(std::string(spelling.opener), calls, spelling.closer);
}

/// Empty if the answer is free.
std::string visible_structure(const AnswerFormat& format, const ChatOptions& options) {
  using namespace structure;
  if (format.tools.empty()) return options.grammar ? of(options.grammar) : "";
  if (options.tool_choice == ToolChoice::Required || !options.required_tool.empty())
    return calls_structure(format, options);
  if (options.grammar) return any_of({of(options.grammar), calls_structure(format, options)});
  if (options.parallel_calls && std::ranges::none_of(format.tools, &Tool::strict)) return "";
  const std::string calls = calls_structure(format, options);
  const std::string_view mark = spelling_of(format.syntax).first_mark;
  return mark.empty() ? any_of({of({Grammar::Kind::Regex, R"([ \n]*[^{ \n][\s\S]*)"}), calls})
                      : sequence({text_without(mark, spelling_of(format.syntax).other_mark),
                                  optional(calls)});
}

}  // namespace

Grammar answer_grammar(const AnswerFormat& format, const ChatOptions& options) {
  using namespace structure;
  const std::string visible = visible_structure(format, options);
  if (visible.empty()) return {};
  if (format.reasoning_closer.empty()) return {Grammar::Kind::Structure, visible};
  std::string reasoning =
      sequence({text_without(format.reasoning_closer), literal(format.reasoning_closer),
                of({Grammar::Kind::Regex, R"(\n{0,2})"})});
  if (!format.in_reasoning)
    reasoning = optional(sequence({literal(format.reasoning_opener), reasoning}));
  return {Grammar::Kind::Structure, sequence({reasoning, visible})};
}

}  // namespace packdot
