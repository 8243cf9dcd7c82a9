#include "packdot/generate.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/stopwatch.h"
#include "text/unicode.h"

namespace packdot {
namespace {

/// Appends tokens to the sequence and, if asked, picks the next.
std::optional<Token> advance(LanguageModel& model, Sampler& sampler, const ModelInput& input) {
  const std::vector<Token> picked = model.sample({&input, 1}, sampler);
  return picked.empty() ? std::nullopt : std::optional(picked[0]);
}

/// Where the longest end of `text` starts with which a stop string begins, or the size of `text`.
size_t start_of_possible_stop(std::string_view text, std::span<const std::string> stops) {
  size_t start = 0;
  const auto may_follow = [&](const std::string& stop) {
    return stop.starts_with(text.substr(start));
  };
  while (start < text.size() && std::ranges::none_of(stops, may_follow)) ++start;
  return start;
}

}  // namespace

std::string_view stop_reason_name(StopReason reason) {
  constexpr std::array kNames = {"end token", "token limit", "context full", "cancelled",
                                 "stop string"};
  return kNames.at(static_cast<size_t>(reason));
}

struct Generator::State {
  /// Passes text on, but for an end that may grow into a stop string. Returns whether it met one.
  bool emit(const std::string& more, bool last) {
    held += more;
    size_t stop = std::string::npos;
    for (const std::string& each : options.stop) stop = std::min(stop, held.find(each));
    const bool met = stop != std::string::npos;
    const std::string text =
        held.substr(0, met || last ? stop : start_of_possible_stop(held, options.stop));
    held.erase(0, met ? std::string::npos : text.size());
    result.text += text;
    if (options.on_text && !text.empty()) options.on_text(text);
    return met;
  }

  std::optional<StopReason> pass() {
    if (std::ssize(result.tokens) >= std::min(limit, room)) {
      return limit <= room ? StopReason::Limit : StopReason::ContextFull;
    }
    if (options.cancelled && options.cancelled()) return StopReason::Cancelled;
    const bool prefill = result.tokens.empty();
    const std::span<const Token> pending = prefill ? std::span(fresh).subspan(result.prefill_tokens)
                                                   : std::span(result.tokens).last(1);
    // There is a chance to cancel after each pass.
    const bool last = !options.cancelled || std::ssize(pending) <= model.batch_tokens();
    const auto part = last ? pending : pending.first(model.batch_tokens());
    Stopwatch stopwatch;
    const auto next =
        advance(model, sampler,
                {&sequence, part, last ? Predict::Last : Predict::None, model.context() - room});
    (prefill ? result.prefill_seconds : result.decode_seconds) += stopwatch.lap() / 1e3;
    (prefill ? result.prefill_tokens : result.decode_steps) += std::ssize(part);

    if (!next) return std::nullopt;
    if (std::ranges::binary_search(tokenizer.end_tokens(), *next)) return StopReason::EndToken;
    result.tokens.push_back(*next);
    return emit(stream.push(*next), false) ? std::optional(StopReason::StopString) : std::nullopt;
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
  std::string held;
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
  for (const std::string& stop : options.stop) {
    check(!stop.empty(), "a stop string is empty");
    check_utf8(stop, "a stop string");
  }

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
  state_->result.reason = *reason;
  if (*reason != StopReason::StopString) state_->emit(state_->stream.finish(), true);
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
