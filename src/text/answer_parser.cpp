#include "text/answer_parser.h"

#include <algorithm>
#include <utility>

#include "text/calls/harmony.h"
#include "text/tool_syntax.h"

namespace packdot {
namespace {

constexpr size_t kNowhere = std::string::npos;

size_t after_spaces(std::string_view text) {
  return std::min(text.find_first_not_of(" \n"), text.size());
}

}  // namespace

size_t start_of_partial(std::string_view text, std::string_view mark) {
  size_t start = text.size() - std::min(text.size(), mark.size());
  while (!mark.starts_with(text.substr(start))) ++start;
  return start;
}

AnswerParser::AnswerParser(AnswerFormat format)
    : format_(std::move(format)),
      state_(format_.in_reasoning               ? State::Reasoning
             : format_.reasoning_opener.empty() ? State::FirstText
                                                : State::Start),
      skip_newlines_(format_.in_reasoning) {}

AnswerParser::Parts AnswerParser::push(std::string_view more, bool last) {
  held_ += more;
  Parts parts;
  for (bool moved = true; moved;) {
    if (skip_newlines_) {
      held_.erase(0, held_.find_first_not_of('\n'));
      skip_newlines_ = held_.empty();
    }
    switch (state_) {
      case State::Start: moved = read_start(last); break;
      case State::Header: moved = read_header(parts, last); break;
      case State::Reasoning: moved = read_reasoning(parts, last); break;
      case State::FirstText: moved = read_first_text(last); break;
      case State::Text: moved = read_text(parts, last); break;
      case State::Call: moved = read_call(parts, last); break;
    }
  }
  return parts;
}

bool AnswerParser::enter(State state, size_t consumed, bool skip_newlines) {
  state_ = state;
  held_.erase(0, consumed);
  skip_newlines_ = skip_newlines;
  return true;
}

std::optional<AnswerParser::Found> AnswerParser::pass_on_before(
    std::initializer_list<std::string_view> marks, std::string& out, bool last) {
  std::string_view whole;
  size_t start = held_.size();
  for (const std::string_view mark : marks) {
    if (mark.empty()) continue;
    const size_t found = held_.find(mark);
    const size_t own = found != kNowhere || last ? found : start_of_partial(held_, mark);
    if (own >= start) continue;
    start = own;
    whole = found != kNowhere ? mark : "";
  }
  size_t end = start;
  while ((!whole.empty() || !last) && end > 0 && held_[end - 1] == '\n') --end;
  out.append(held_, 0, end);
  held_.erase(0, end);
  return whole.empty() ? std::nullopt : std::optional(Found{whole, start - end + whole.size()});
}

bool AnswerParser::read_start(bool last) {
  if (is(ToolSyntax::Harmony)) return enter(State::Header, 0);
  const std::string& opener = format_.reasoning_opener;
  const std::string& closer = format_.reasoning_closer;
  const size_t first = after_spaces(held_);
  const std::string_view rest = std::string_view(held_).substr(first);
  if (rest.starts_with(opener)) return enter(State::Reasoning, first + opener.size(), true);
  // This is how MiniMax says that it will not reason.
  if (rest.starts_with(closer)) return enter(State::FirstText, first + closer.size(), true);
  return (last || !(opener.starts_with(rest) || closer.starts_with(rest))) &&
         enter(State::FirstText, 0);
}

bool AnswerParser::read_header(Parts& parts, bool last) {
  const std::string_view rest = std::string_view(held_).substr(after_spaces(held_));
  if (!harmony::may_be_header(rest)) return enter(State::Text, 0);
  const size_t end = held_.find(harmony::kMessage);
  // A header that the token limit cuts short says nothing.
  if (end == kNowhere) return last && enter(State::Text, rest.starts_with("<|") ? held_.size() : 0);
  const size_t body = end + harmony::kMessage.size();
  const harmony::Kind kind =
      harmony::kind_of(std::string_view(held_).substr(0, end), format_.tools);
  if (kind == harmony::Kind::Call) {
    body_ = 0;
    searched_ = body;
    return enter(State::Call, 0);
  }
  const bool reasons = kind == harmony::Kind::Reasoning;
  if (std::exchange(reasons ? has_reasoning_ : has_text_, true))
    (reasons ? parts.reasoning : parts.text) += "\n\n";
  return enter(reasons ? State::Reasoning : State::Text, body);
}

bool AnswerParser::read_reasoning(Parts& parts, bool last) {
  const bool gemma = is(ToolSyntax::Gemma);
  const std::string_view closer = gemma                     ? kGemmaCloser
                                  : is(ToolSyntax::Harmony) ? harmony::kEnd
                                                            : format_.reasoning_closer;
  // Gemma may start a call without closing its reasoning.
  const std::string_view call =
      gemma && !format_.tools.empty() ? spelling_of(format_.syntax).first_mark : "";
  const std::optional<Found> found = pass_on_before({closer, call}, parts.reasoning, last);
  if (!found) return false;
  if (is(ToolSyntax::Harmony)) return enter(State::Header, found->end);
  return enter(State::FirstText, found->mark == call ? 0 : found->end, true);
}

bool AnswerParser::read_first_text(bool last) {
  if (format_.tools.empty() || !is(ToolSyntax::Llama)) return enter(State::Text, 0, skip_newlines_);
  const size_t first = after_spaces(held_);
  if (first == held_.size() && !last) return false;
  return enter(held_[first] == '{' ? State::Call : State::Text, 0);
}

bool AnswerParser::read_text(Parts& parts, bool last) {
  if (is(ToolSyntax::Harmony)) {
    const std::optional<Found> found = pass_on_before({harmony::kEnd}, parts.text, last);
    return found && enter(State::Header, found->end);
  }
  const CallSpelling spelling =
      format_.tools.empty() ? CallSpelling() : spelling_of(format_.syntax);
  // Gemma opens and closes its channel in the midst of its text too, even if told not to reason.
  const bool gemma = is(ToolSyntax::Gemma);
  if (!gemma && spelling.first_mark.empty()) {
    parts.text += std::exchange(held_, {});
    return false;
  }
  const std::optional<Found> found =
      pass_on_before({spelling.first_mark, spelling.other_mark, gemma ? kGemmaOpener : "",
                      gemma ? kGemmaCloser : ""},
                     parts.text, last);
  if (!found) return false;
  if (found->mark == kGemmaOpener) return enter(State::Reasoning, found->end, true);
  if (found->mark == kGemmaCloser) return enter(State::Text, found->end);
  searched_ = body_ = found->end;
  return enter(State::Call, 0);
}

bool AnswerParser::read_call(Parts& parts, bool last) {
  const auto read_up_to = [&](size_t end) {
    const std::vector<ToolCall> calls =
        read_calls(std::string_view(held_).substr(body_, end - body_), format_);
    parts.calls.insert(parts.calls.end(), calls.begin(), calls.end());
    return !calls.empty();
  };
  // The mark may also lie within an argument.
  const std::string_view mark = spelling_of(format_.syntax).last_mark;
  for (size_t end = 0; !mark.empty() && (end = held_.find(mark, searched_)) != kNowhere;) {
    searched_ = end + mark.size();
    if (read_up_to(end))
      return enter(is(ToolSyntax::Harmony) ? State::Header : State::Text, searched_, true);
  }
  if (!last) return false;
  if (read_up_to(held_.size())) return enter(State::Text, held_.size());
  // Well-formed calls may follow it.
  const size_t text = body_ == 0 ? held_.size() : body_;
  parts.text.append(held_, 0, text);
  return enter(State::Text, text);
}

}  // namespace packdot
