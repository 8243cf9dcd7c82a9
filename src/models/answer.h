#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "packdot/generate.h"
#include "text/answer_parser.h"
#include "text/grammar/constraint.h"

namespace packdot {

/// All of an answer but the model: which tokens may come next, what they say, and when it ends.
class Answer {
 public:
  /// Refuses bad options, and a prompt that leaves no room.
  Answer(const Tokenizer& tokenizer, GenerationOptions options, int64_t prompt_tokens, int context);

  int64_t most_tokens() const { return most_tokens_; }
  /// Why it ends when it has that many.
  StopReason limit_reason() const { return limit_reason_; }
  bool is_cancelled() const { return options_.cancelled && options_.cancelled(); }

  /// Of the next token, as Sample::masks. Empty if any may come.
  std::span<const uint32_t> mask();
  /// Calls `use` with that, and then with the mask that would follow each draft, until one of them
  /// is not allowed or leaves the grammar nothing to follow.
  void for_each_mask(std::span<const Token> drafts,
                     const std::function<void(std::span<const uint32_t>)>& use);
  /// Appends to `out`, and returns why the answer ends there, if it does.
  std::optional<StopReason> push(Token token, Generation& out);
  /// Appends what was held back, and sets the reason.
  void finish(StopReason reason, Generation& out);

 private:
  bool is_end(Token token) const;
  /// Passes text on, but for an end that may grow into a stop string. Returns whether it met one.
  bool emit(std::string_view more, bool last, Generation& out);

  Tokenizer tokenizer_;
  GenerationOptions options_;
  int64_t most_tokens_;
  StopReason limit_reason_;
  int64_t tokens_ = 0;
  TextStream stream_;
  AnswerParser parser_;
  std::string held_;
  std::unique_ptr<Matcher> matcher_;
  std::vector<uint32_t> allowed_;
  std::vector<uint32_t> mask_;
};

}  // namespace packdot
