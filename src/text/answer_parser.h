#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/tools.h"

namespace packdot {

/// Where the longest end of `text` starts with which `mark` begins, or the size of `text`.
size_t start_of_partial(std::string_view text, std::string_view mark);

/// Divides an answer into reasoning, text and calls as it arrives. It holds back only what may
/// still turn out to be a mark or a call. A call that is malformed stays text.
class AnswerParser {
 public:
  struct Parts {
    std::string reasoning;
    std::string text;
    std::vector<ToolCall> calls;
  };

  explicit AnswerParser(AnswerFormat format);

  /// Nothing is held back of the `last` piece.
  Parts push(std::string_view more, bool last);
  bool is_reasoning() const { return state_ == State::Reasoning; }

 private:
  enum class State : uint8_t { Start, Reasoning, FirstText, Text, Call };

  /// Each returns whether it has entered another state.
  bool read_start(bool last);
  bool read_reasoning(Parts& parts, bool last);
  bool read_first_text(bool last);
  bool read_text(Parts& parts, bool last);
  bool read_call(Parts& parts, bool last);

  bool enter(State state, size_t consumed, bool skip_newlines = false);
  /// Moves to `out` what comes before `mark` and the newlines in front of it. Returns where the
  /// mark then is, if it has come.
  size_t pass_on_before(std::string_view mark, std::string& out, bool last);

  AnswerFormat format_;
  State state_;
  std::string held_;
  bool skip_newlines_;   ///< those after a mark are the template's
  size_t body_ = 0;      ///< where a call's text starts in held_
  size_t searched_ = 0;  ///< no call ends before it
};

}  // namespace packdot
