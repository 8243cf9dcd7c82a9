#include "text/answer_parser.h"

#include <algorithm>
#include <utility>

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

size_t AnswerParser::pass_on_before(std::string_view mark, std::string& out, bool last) {
  const size_t found = held_.find(mark);
  size_t end = held_.size();
  if (found != kNowhere || !last) {
    end = found != kNowhere ? found : start_of_partial(held_, mark);
    while (end > 0 && held_[end - 1] == '\n') --end;
  }
  out.append(held_, 0, end);
  held_.erase(0, end);
  return found == kNowhere ? found : found - end;
}

bool AnswerParser::read_start(bool last) {
  const std::string& opener = format_.reasoning_opener;
  const size_t first = after_spaces(held_);
  const std::string_view rest = std::string_view(held_).substr(first);
  if (rest.starts_with(opener)) return enter(State::Reasoning, first + opener.size(), true);
  return (last || !opener.starts_with(rest)) && enter(State::FirstText, 0);
}

bool AnswerParser::read_reasoning(Parts& parts, bool last) {
  const std::string& closer = format_.reasoning_closer;
  const size_t found = pass_on_before(closer, parts.reasoning, last);
  return found != kNowhere && enter(State::FirstText, found + closer.size(), true);
}

bool AnswerParser::read_first_text(bool last) {
  if (format_.tools.empty() || !spelling_of(format_.syntax).first_mark.empty())
    return enter(State::Text, 0, skip_newlines_);
  const size_t first = after_spaces(held_);
  if (first == held_.size() && !last) return false;
  return enter(held_[first] == '{' ? State::Call : State::Text, 0);
}

bool AnswerParser::read_text(Parts& parts, bool last) {
  const CallSpelling& spelling = spelling_of(format_.syntax);
  std::string_view mark = spelling.first_mark;
  if (format_.tools.empty() || mark.empty()) {
    parts.text += std::exchange(held_, {});
    return false;
  }
  const auto earliest = [&](std::string_view each) {
    return std::min(held_.find(each), start_of_partial(held_, each));
  };
  if (!spelling.other_mark.empty() && earliest(spelling.other_mark) < earliest(mark))
    mark = spelling.other_mark;
  const size_t found = pass_on_before(mark, parts.text, last);
  searched_ = body_ = found + mark.size();
  return found != kNowhere && enter(State::Call, 0);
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
    if (read_up_to(end)) return enter(State::Text, searched_, true);
  }
  if (!last) return false;
  if (read_up_to(held_.size())) return enter(State::Text, held_.size());
  // Well-formed calls may follow it.
  const size_t text = body_ == 0 ? held_.size() : body_;
  parts.text.append(held_, 0, text);
  return enter(State::Text, text);
}

}  // namespace packdot
