#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"
#include "packdot/grammar.h"
#include "packdot/language_model.h"
#include "packdot/prompts.h"
#include "packdot/sampler.h"
#include "packdot/tokenizer.h"
#include "packdot/tools.h"

namespace packdot {

enum class StopReason : uint8_t { EndToken, Limit, ContextFull, Cancelled, StopString };

/// As in "end token".
PACKDOT_API std::string_view stop_reason_name(StopReason reason);

struct GenerationOptions {
  std::optional<int64_t> max_tokens;
  /// The answer goes on from the prompt's last word, rather than opening a turn; see TextStream.
  bool continues = false;
  /// Gets the answer as it grows, in pieces of whole UTF-8.
  std::function<void(std::string_view)> on_text;
  /// Asked before each pass of the model, also within a long prompt.
  std::function<bool()> cancelled;
  /// The answer ends before the first of these that its text holds.
  std::vector<std::string> stop;
  bool ignore_end = false;  ///< goes on past end tokens
  std::shared_ptr<const Constraint> constraint;
  std::vector<Token> allowed;  ///< if there are any, the only tokens that may be picked
  AnswerFormat format;         ///< reasoning and calls are then no part of the text
};

/// What a caller asks for. Whatever is absent is as the model's makers recommend, or else packdot's
/// default. The fields are those of SamplingOptions and GenerationOptions.
struct AnswerChoices {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<uint64_t> seed;  ///< random by default
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<int> penalty_window;
  std::optional<int64_t> max_tokens;
  std::optional<std::vector<std::string>> stop;
  bool ignore_model = false;  ///< leaves out the makers' settings
  /// What neither sets is off, as in OpenAI's API: the temperature is 1, and every token may come.
  bool neutral = false;
};

struct AnswerOptions {
  SamplingOptions sampling;
  GenerationOptions generation;
};

/// Completes the choices from a model's metadata. Refuses a setting of its makers that packdot
/// lacks, and warns of a choice that can have no effect.
PACKDOT_API AnswerOptions answer_options(const Metadata& metadata,
                                         const AnswerChoices& choices = {});

/// A prompt, and how to answer it.
struct Question {
  std::vector<Token> prompt;
  SamplingOptions sampling;
  GenerationOptions generation;
};

/// The next turn of a conversation, with its constraint and its format.
PACKDOT_API Question chat_question(const Prompts& prompts, std::span<const ChatMessage> messages,
                                   const ChatOptions& options = {},
                                   const AnswerChoices& choices = {});

struct Generation {
  std::string text;
  std::vector<Token> tokens;  ///< without the end token, but with those of a stop string
  StopReason reason = StopReason::EndToken;
  std::string stop;  ///< the string that ended it
  std::string reasoning;
  int64_t reasoning_tokens = 0;
  std::vector<ToolCall> tool_calls;

  int64_t reused_tokens = 0;   ///< of the prompt, found in the cache
  int64_t prefill_tokens = 0;  ///< of the prompt, computed
  double prefill_seconds = 0;
  int64_t decode_steps = 0;  ///< the tokens after the first, however few passes they took
  double decode_seconds = 0;
  int64_t drafted_tokens = 0;   ///< that speculative decoding has verified
  int64_t accepted_tokens = 0;  ///< of those; each has spared a pass
};

/// Answers a prompt. Whatever `sequence` has in common with the start of it is not computed again,
/// so pass the same one for every turn of a conversation. The prompt and the answer together stay
/// within the model's context, and a prompt that leaves no room is refused.
PACKDOT_API Generation generate(LanguageModel& model, Sequence& sequence,
                                const Tokenizer& tokenizer, Sampler& sampler,
                                std::span<const Token> prompt,
                                const GenerationOptions& options = {});

/// The same, one pass of the model at a time. The model, the sequence and the sampler must outlive
/// it, and nothing else may change the sequence meanwhile.
class PACKDOT_API Generator {
 public:
  Generator(LanguageModel& model, Sequence& sequence, const Tokenizer& tokenizer, Sampler& sampler,
            std::span<const Token> prompt, const GenerationOptions& options = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  ~Generator();

  /// May add several tokens. Returns false once the answer has ended.
  bool step();
  /// What there is so far. Its reason is set at the end.
  const Generation& result() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot
