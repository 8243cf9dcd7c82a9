#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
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
  enum class State : uint8_t { Start, Header, Reasoning, FirstText, Text, Call };
  struct Found {
    std::string_view mark;
    size_t end;  ///< in held_
  };

  /// Each returns whether it has entered another state.
  bool read_start(bool last);
  bool read_header(Parts& parts, bool last);
  bool read_reasoning(Parts& parts, bool last);
  bool read_first_text(bool last);
  bool read_text(Parts& parts, bool last);
  bool read_call(Parts& parts, bool last);

  bool enter(State state, size_t consumed, bool skip_newlines = false);
  /// Moves to `out` what comes before the first of `marks` and the newlines in front of it. Returns
  /// that mark, if it has come. Those that are empty never do.
  std::optional<Found> pass_on_before(std::initializer_list<std::string_view> marks,
                                      std::string& out, bool last);
  bool is(ToolSyntax syntax) const { return format_.syntax == syntax; }

  AnswerFormat format_;
  State state_;
  std::string held_;
  bool skip_newlines_;   ///< those after a mark are the template's
  size_t body_ = 0;      ///< where a call's text starts in held_
  size_t searched_ = 0;  ///< no call ends before it
  /// Whether such a message of Harmony's has come.
  bool has_reasoning_ = false;
  bool has_text_ = false;
};

}  // namespace packdot
