#include "packdot/generate.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/stopwatch.h"
#include "models/decoder_settings.h"

namespace packdot {
namespace {

/// How much of a prompt is read between two chances to cancel.
constexpr size_t kCancellableTokens = ModelOptions().batch_tokens;

/// Appends tokens to the sequence and, if asked, picks the next.
std::optional<Token> advance(LanguageModel& model, Sampler& sampler, const ModelInput& input) {
  const std::vector<Token> picked = model.sample({&input, 1}, sampler);
  return picked.empty() ? std::nullopt : std::optional(picked[0]);
}

}  // namespace

std::string_view stop_reason_name(StopReason reason) {
  constexpr std::array kNames = {"end token", "token limit", "context full", "cancelled"};
  return kNames.at(static_cast<size_t>(reason));
}

struct Generator::State {
  void emit(const std::string& text) {
    result.text += text;
    if (options.on_text && !text.empty()) options.on_text(text);
  }

  std::optional<StopReason> pass() {
    if (std::ssize(result.tokens) >= std::min(limit, room)) {
      return limit <= room ? StopReason::Limit : StopReason::ContextFull;
    }
    if (options.cancelled && options.cancelled()) return StopReason::Cancelled;
    const bool prefill = result.tokens.empty();
    const std::span<const Token> pending = prefill ? std::span(fresh).subspan(result.prefill_tokens)
                                                   : std::span(result.tokens).last(1);
    const bool last = !options.cancelled || pending.size() <= kCancellableTokens;
    const auto part = last ? pending : pending.first(kCancellableTokens);
    Stopwatch stopwatch;
    const auto next =
        advance(model, sampler, {&sequence, part, last ? Predict::Last : Predict::None});
    (prefill ? result.prefill_seconds : result.decode_seconds) += stopwatch.lap() / 1e3;
    (prefill ? result.prefill_tokens : result.decode_steps) += std::ssize(part);

    if (!next) return std::nullopt;
    if (std::ranges::binary_search(tokenizer.end_tokens(), *next)) return StopReason::EndToken;
    result.tokens.push_back(*next);
    emit(stream.push(*next));
    return std::nullopt;
  }

  LanguageModel& model;
  Sequence& sequence;
  Tokenizer tokenizer;
  Sampler& sampler;
  GenerationOptions options;
  int64_t room;
  int64_t limit = options.max_tokens.value_or(INT64_MAX);
  TextStream stream{tokenizer, options.continues};
  /// What the cache lacks of the prompt. A copy, since the prompt may be a view of the sequence.
  std::vector<Token> fresh;
  Generation result;
  bool ended = false;
};

Generator::Generator(LanguageModel& model, Sequence& sequence, const Tokenizer& tokenizer,
                     Sampler& sampler, std::span<const Token> prompt,
                     const GenerationOptions& options)
    : state_(new State{model, sequence, tokenizer, sampler, options,
                       model.context() - std::ssize(prompt)}) {
  check_vocabulary(tokenizer, model.config());
  check(!prompt.empty(), "the prompt is empty");
  check(state_->room > 0, "the prompt has {} tokens, which leaves no room in the context of {}",
        prompt.size(), model.context());
  check(state_->limit >= 0, "the token limit must be at least 0, not {}", state_->limit);

  // The last token always runs, since its logits are not cached.
  const auto head = prompt.first(prompt.size() - 1);
  const int64_t reused = std::ranges::mismatch(head, sequence.tokens()).in1 - head.begin();
  state_->result.reused_tokens = reused;
  state_->fresh.assign(prompt.begin() + reused, prompt.end());
  sequence.truncate(reused);
}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

bool Generator::step() {
  if (state_->ended) return false;
  const std::optional<StopReason> reason = state_->pass();
  if (!reason) return true;
  state_->ended = true;
  state_->result.reason = *reason;
  state_->emit(state_->stream.finish());
  return false;
}

const Generation& Generator::result() const { return state_->result; }

Generation generate(LanguageModel& model, Sequence& sequence, const Tokenizer& tokenizer,
                    Sampler& sampler, std::span<const Token> prompt,
                    const GenerationOptions& options) {
  Generator generator(model, sequence, tokenizer, sampler, prompt, options);
  while (generator.step()) {
  }
  return generator.result();
}

}  // namespace packdot
