#include "text/chat_grammar.h"

#include <algorithm>

#include "core/check.h"
#include "io/input_file.h"
#include "text/calls/harmony.h"
#include "text/calls/readers.h"
#include "text/grammar/structure.h"
#include "text/tool_syntax.h"

namespace packdot {
namespace {

std::string arguments_structure(const Tool& tool, ToolSyntax syntax) {
  using namespace structure;
  if (tool.parameters.empty() || tool.parameters == "{}")
    return arguments(R"({"type": "object", "properties": {}})", syntax);
  try {
    return about("the tool " + tool.name, [&] {
      std::string exact = arguments(tool.parameters, syntax);
      // In these, xgrammar lacks even common keywords, such as minLength.
      if (syntax == ToolSyntax::Gemma || syntax == ToolSyntax::MiniMax) check_enforceable(exact);
      return exact;
    });
  } catch (const Error&) {
    if (tool.strict) throw;
    // No grammar can pair the tags of elements whose names it does not know.
    if (syntax == ToolSyntax::MiniMax)
      return text_without(fmt::format("{}</invoke>", calls::kMiniMaxMark),
                          spelling_of(syntax).last_mark);
    return arguments(R"({"type": "object"})", syntax);
  }
}

/// The model names the function before or after its channel, and then perhaps the type.
std::string harmony_call_header(const std::string& name) {
  using namespace structure;
  const std::string recipient = " to=functions." + name;
  const std::string channel = fmt::format("{}commentary", harmony::kChannel);
  return sequence({any_of({literal(recipient + channel), literal(channel + recipient)}),
                   of({Grammar::Kind::Regex, R"(( json| ?<\|constrain\|>json)?)"}),
                   literal(harmony::kMessage)});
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
    const std::string values = arguments_structure(tool, format.syntax);
    each.push_back(
        format.syntax == ToolSyntax::Harmony
            ? sequence({harmony_call_header(tool.name), values})
            : around(fmt::format("{}{}{}", spelling.before_name, tool.name, spelling.after_name),
                     values, spelling.after_arguments));
  }
  std::string calls = any_of(each);
  if (options.parallel_calls && options.required_tool.empty() && !spelling.first_mark.empty())
    calls = sequence({calls, repeated(around(std::string(spelling.separator), calls, ""))});
  return around(std::string(spelling.opener), calls, spelling.closer);
}

bool must_call(const ChatOptions& options) {
  return options.tool_choice == ToolChoice::Required || !options.required_tool.empty();
}

bool is_free(const AnswerFormat& format, const ChatOptions& options) {
  if (options.grammar) return false;
  return format.tools.empty() || (!must_call(options) && options.parallel_calls &&
                                  std::ranges::none_of(format.tools, &Tool::strict));
}

std::string visible_structure(const AnswerFormat& format, const ChatOptions& options) {
  using namespace structure;
  if (format.tools.empty()) return of(options.grammar);
  std::string calls = calls_structure(format, options);
  if (must_call(options)) return calls;
  if (options.grammar) return any_of({of(options.grammar), calls});
  const std::string_view mark = spelling_of(format.syntax).first_mark;
  return mark.empty() ? any_of({of({Grammar::Kind::Regex, R"([ \n]*[^{ \n][\s\S]*)"}), calls})
                      : sequence({text_without(mark, spelling_of(format.syntax).other_mark),
                                  optional(calls)});
}

std::string reasoning_structure(const AnswerFormat& format) {
  using namespace structure;
  // A call would end Gemma's reasoning, and be free as well.
  const std::string_view call =
      format.syntax == ToolSyntax::Gemma ? spelling_of(format.syntax).first_mark : "";
  const std::string end =
      sequence({literal(format.reasoning_closer), of({Grammar::Kind::Regex, R"(\n{0,2})"})});
  std::string open = sequence({text_without(format.reasoning_closer, call), end});
  if (format.in_reasoning) return open;
  const std::string whole = sequence({literal(format.reasoning_opener), open});
  return optional(format.syntax == ToolSyntax::MiniMax ? any_of({whole, end}) : whole);
}

std::string harmony_structure(const AnswerFormat& format, const ChatOptions& options) {
  using namespace structure;
  const std::string free = text_without(harmony::kEnd);
  std::string text = options.grammar ? of(options.grammar) : free;
  // The prompt has opened the last message.
  if (format.reasoning_opener.empty()) return text;
  const auto earlier = [&](std::string_view header) {
    return optional(
        sequence({literal(header), free, literal(harmony::kEnd), literal(harmony::kStart)}));
  };
  std::vector<std::string> endings;
  if (!format.tools.empty()) {
    const std::string call = calls_structure(format, options);
    endings.push_back(must_call(options) || options.grammar
                          ? call
                          : sequence({earlier(harmony::kCommentary), call}));
  }
  if (!must_call(options)) {
    endings.push_back(
        sequence({literal(fmt::format("{}final", harmony::kChannel)),
                  optional(literal(" <|constrain|>json")), literal(harmony::kMessage), text}));
  }
  return sequence({earlier(harmony::kAnalysis), any_of(endings)});
}

}  // namespace

Grammar answer_grammar(const AnswerFormat& format, const ChatOptions& options) {
  if (is_free(format, options)) return {};
  if (format.syntax == ToolSyntax::Harmony)
    return {Grammar::Kind::Structure, harmony_structure(format, options)};
  const std::string visible = visible_structure(format, options);
  if (format.reasoning_closer.empty()) return {Grammar::Kind::Structure, visible};
  return {Grammar::Kind::Structure, structure::sequence({reasoning_structure(format), visible})};
}

}  // namespace packdot
