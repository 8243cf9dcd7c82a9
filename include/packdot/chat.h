#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"
#include "packdot/grammar.h"
#include "packdot/json.h"
#include "packdot/metadata.h"
#include "packdot/tokenizer.h"
#include "packdot/tools.h"

namespace packdot {

struct ChatMessage {
  std::string role;  ///< "system", "user", "assistant" or "tool"
  std::string content;
  std::string reasoning;             ///< an assistant's
  std::vector<ToolCall> tool_calls;  ///< likewise
  std::string tool_call_id;          ///< of the call that a tool's message answers
  std::string name;
};

/// Reads a JSON list of messages in OpenAI's form. A content may be a list of text parts, which
/// newlines join. A refusal names `source`.
PACKDOT_API std::vector<ChatMessage> parse_messages(std::string_view json, std::string_view source);
PACKDOT_API std::vector<ChatMessage> read_messages(const Json& list);
/// Reads functions in OpenAI's form, with or without the "function" around each.
PACKDOT_API std::vector<Tool> read_tools(const Json& list);

enum class ToolChoice : uint8_t { Auto, None, Required };

struct ChatOptions {
  /// Ends with the opening of the assistant's turn.
  bool add_generation_prompt = true;
  /// For models that can reason before they answer. Absent, the template decides.
  std::optional<bool> enable_thinking;
  std::vector<Tool> tools;
  std::string reasoning_effort;  ///< for the templates that know it, as in "low"
  std::string variables;         ///< more for the template, as a JSON object

  // The rest matter to ChatTemplate::prepare.
  ToolChoice tool_choice = ToolChoice::Auto;
  std::string required_tool;  ///< if given, the answer is one call of this
  bool parallel_calls = true;
  Grammar grammar;         ///< of the answer's text
  bool continues = false;  ///< the caller appends the start of that text to the prompt
};

/// Reads OpenAI's `response_format`, whose type may also be "regex", with a `pattern`, or
/// "grammar", with a `grammar`.
PACKDOT_API Grammar read_response_format(const Json& format);
/// Takes OpenAI's words, of which "none" turns reasoning off.
PACKDOT_API void set_reasoning_effort(ChatOptions& options, std::string_view effort);
/// Reads a conversation's settings in OpenAI's form, from the fields `tools`, `tool_choice`,
/// `parallel_tool_calls`, `response_format`, `reasoning_effort` and `chat_template_kwargs`.
PACKDOT_API ChatOptions read_chat_options(const Json& request);

/// All that answering a conversation needs.
struct ChatPrompt {
  std::vector<Token> tokens;
  AnswerFormat format;
  Grammar grammar;  ///< of the whole answer, with its reasoning and calls
};

PACKDOT_API bool has_chat_template(const Metadata& metadata);

/// A model's Jinja chat template. Copies share it, and any thread may use it.
class PACKDOT_API ChatTemplate {
 public:
  ChatTemplate(const Metadata& metadata, const Tokenizer& tokenizer);
  /// With the template `source` in place of the model's own.
  ChatTemplate(const Metadata& metadata, const Tokenizer& tokenizer, std::string_view source);

  /// The text that transformers' apply_chat_template gives. If the template has no place for
  /// tools, the system message describes them. docs/text.md has the other differences.
  std::string render(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;
  /// That text as a prompt. It has the start token once if the model needs one, and control tokens
  /// spelled in a message stay text.
  std::vector<Token> encode(std::span<const ChatMessage> messages,
                            const ChatOptions& options = {}) const;
  /// The same, with how to constrain the answer and take it apart. A system message for which the
  /// template has no place joins the user's.
  ChatPrompt prepare(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;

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
