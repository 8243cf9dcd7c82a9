#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"
#include "packdot/metadata.h"
#include "packdot/tokenizer.h"

namespace packdot {

struct ChatMessage {
  std::string role;  ///< "system", "user" or "assistant"
  std::string content;
};

/// Reads a JSON list of messages in OpenAI's form. A content may be a list of text parts, which
/// newlines join. A refusal names `source`.
PACKDOT_API std::vector<ChatMessage> parse_messages(std::string_view json, std::string_view source);

struct ChatOptions {
  /// Ends with the opening of the assistant's turn.
  bool add_generation_prompt = true;
  /// For models that can reason before they answer. Absent, the template decides.
  std::optional<bool> enable_thinking;
};

PACKDOT_API bool has_chat_template(const Metadata& metadata);

/// A model's Jinja chat template. Copies share it, and any thread may use it.
class PACKDOT_API ChatTemplate {
 public:
  ChatTemplate(const Metadata& metadata, const Tokenizer& tokenizer);
  /// With the template `source` in place of the model's own.
  ChatTemplate(const Metadata& metadata, const Tokenizer& tokenizer, std::string_view source);

  /// The text that transformers' apply_chat_template gives.
  std::string render(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;
  /// That text as a prompt. It has the start token once if the model needs one, and control tokens
  /// spelled in a message stay text.
  std::vector<Token> encode(std::span<const ChatMessage> messages,
                            const ChatOptions& options = {}) const;

  /// Makes room in a `context` that the prompt and an answer of `answer_tokens` would overfill, by
  /// erasing the oldest turns. System messages and the last turn stay. It frees half of the context
  /// at once, since all that is left has to be computed again. Returns how many messages went.
  size_t drop_oldest_turns(std::vector<ChatMessage>& messages, int64_t context,
                           std::optional<int64_t> answer_tokens = {},
                           const ChatOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace packdot
