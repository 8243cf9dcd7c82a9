#include "packdot/generate.h"

#include <algorithm>
#include <array>

#include "core/stopwatch.h"
#include "models/draft/drafted_answer.h"

namespace packdot {

std::string_view stop_reason_name(StopReason reason) {
  constexpr std::array kNames = {"end token", "token limit", "context full", "cancelled",
                                 "stop string"};
  return kNames.at(static_cast<size_t>(reason));
}

struct Generator::State {
  std::optional<StopReason> pass() {
    if (answer.most_tokens() == 0) return answer.limit_reason();
    if (answer.is_cancelled()) return StopReason::Cancelled;
    const bool prefill = result.tokens.empty();
    Stopwatch stopwatch;
    if (std::optional<StopReason> reason; !prefill && speculate(reason)) {
      result.decode_seconds += stopwatch.lap() / 1e3;
      return reason;
    }
    const std::span<const Token> pending = prefill ? std::span(fresh).subspan(result.prefill_tokens)
                                                   : std::span(result.tokens).last(1);
    // There is a chance to cancel after each pass.
    const bool last = !cancellable || std::ssize(pending) <= model.batch_tokens();
    const ModelInput input = {&sequence, last ? pending : pending.first(model.batch_tokens()),
                              last ? Predict::Last : Predict::None, prompt_tokens, answer.mask()};
    const std::vector<Token> picked = model.sample({&input, 1}, sampler);
    (prefill ? result.prefill_seconds : result.decode_seconds) += stopwatch.lap() / 1e3;
    (prefill ? result.prefill_tokens : result.decode_steps) += std::ssize(input.tokens);
    return last ? answer.push(picked[0], result) : std::nullopt;
  }

  /// Returns false if no drafts are likely to pay.
  bool speculate(std::optional<StopReason>& reason) {
    DraftedAnswer drafted = {
        .sampler = sampler,
        .prompt_tokens = prompt_tokens,
        .take = [&](Token token) { return !(reason = answer.push(token, result)); },
        .masks = &answer,
        .record = &record,
        .most = answer.most_tokens() - std::ssize(result.tokens) - 1};
    if (!model.speculate(sequence, result.tokens.back(), drafted)) return false;
    result.decode_steps += 1 + drafted.accepted;
    result.drafted_tokens += drafted.drafted;
    result.accepted_tokens += drafted.accepted;
    return true;
  }

  LanguageModel& model;
  Sequence& sequence;
  Sampler& sampler;
  int64_t prompt_tokens;
  bool cancellable;
  Answer answer;
  /// What the cache lacks of the prompt. A copy, since the prompt may be a view of the sequence.
  std::vector<Token> fresh;
  DraftRecord record;
  Generation result;
  bool ended = false;
};

Generator::Generator(LanguageModel& model, Sequence& sequence, const Tokenizer& tokenizer,
                     Sampler& sampler, std::span<const Token> prompt,
                     const GenerationOptions& options)
    : state_(new State{model, sequence, sampler, std::ssize(prompt), options.cancelled != nullptr,
                       Answer(tokenizer, options, std::ssize(prompt), model.context())}) {
  check_vocabulary(tokenizer, model.config());
  // The last token always runs, since its logits are not cached.
  const auto head = prompt.first(prompt.size() - 1);
  state_->fresh.assign(prompt.begin(), prompt.end());
  sequence.truncate(std::ranges::mismatch(head, sequence.tokens()).in1 - head.begin());
  // What the cut has cost counts as fresh, so that it is reported and can be cancelled.
  const int64_t reused = state_->result.reused_tokens = sequence.cached_tokens();
  state_->fresh.erase(state_->fresh.begin(), state_->fresh.begin() + reused);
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
  state_->answer.finish(*reason, state_->result);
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
