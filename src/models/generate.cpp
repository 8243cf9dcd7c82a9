#include "packdot/generate.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "core/check.h"

namespace packdot {
namespace {

using Clock = std::chrono::steady_clock;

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

Generation generate(LanguageModel& model, Sequence& sequence, const Tokenizer& tokenizer,
                    Sampler& sampler, std::span<const Token> prompt,
                    const GenerationOptions& options) {
  check(tokenizer.size() == model.config().vocabulary,
        "the tokenizer's vocabulary has {} tokens, but the model's has {}", tokenizer.size(),
        model.config().vocabulary);
  check(!prompt.empty(), "the prompt is empty");
  const int64_t room = model.context() - std::ssize(prompt);
  check(room > 0, "the prompt has {} tokens, which leaves no room in the context of {}",
        prompt.size(), model.context());
  const int64_t limit = options.max_tokens.value_or(INT64_MAX);
  check(limit >= 0, "the token limit must be at least 0, not {}", limit);

  Generation result;
  // The last token always runs, since its logits are not cached.
  const auto head = prompt.first(prompt.size() - 1);
  result.reused_tokens = std::ranges::mismatch(head, sequence.tokens()).in1 - head.begin();
  // A copy, since the prompt may be a view of the sequence.
  const std::vector<Token> fresh(prompt.begin() + result.reused_tokens, prompt.end());
  sequence.truncate(result.reused_tokens);

  TextStream stream(tokenizer, options.continues);
  const auto emit = [&](const std::string& text) {
    result.text += text;
    if (options.on_text && !text.empty()) options.on_text(text);
  };
  const auto run = [&] {
    std::span<const Token> pending = fresh;
    while (std::ssize(result.tokens) < std::min(limit, room)) {
      if (options.cancelled && options.cancelled()) return StopReason::Cancelled;
      const bool last = !options.cancelled || pending.size() <= kCancellableTokens;
      const auto part = last ? pending : pending.first(kCancellableTokens);
      const auto start = Clock::now();
      const auto next =
          advance(model, sampler, {&sequence, part, last ? Predict::Last : Predict::None});
      const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
      const bool prefill = result.tokens.empty();
      (prefill ? result.prefill_seconds : result.decode_seconds) += seconds;
      (prefill ? result.prefill_tokens : result.decode_steps) += std::ssize(part);

      if (!next) {
        pending = pending.subspan(part.size());
        continue;
      }
      if (std::ranges::binary_search(tokenizer.end_tokens(), *next)) return StopReason::EndToken;
      pending = {&result.tokens.emplace_back(*next), 1};
      emit(stream.push(*next));
    }
    return limit <= room ? StopReason::Limit : StopReason::ContextFull;
  };
  result.reason = run();
  emit(stream.finish());
  return result;
}

}  // namespace packdot
