#include "engine/job.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "models/check_token.h"
#include "models/decoder.h"

namespace packdot {
namespace {

GenerationOptions generation_of(Request& request) {
  if (request.pooling != Pooling::None) request.generation.max_tokens = 0;
  return std::move(request.generation);
}

}  // namespace

Job::Job(Request request, const Tokenizer& tokenizer, int context)
    : Task{std::move(request.prompt)},
      channel_(std::make_shared<Channel>(std::move(request.notify))),
      answer_(tokenizer, generation_of(request), std::ssize(tokens), context),
      sampler_(request.sampling),
      alternatives_(request.logprobs.value_or(-1)),
      pooling_(request.pooling) {
  for (const Token token : tokens) check_token(token, tokenizer.size());
  for (const auto& [token, bias] : request.sampling.logit_bias)
    check_token(token, tokenizer.size());
  const int most = std::min(Sample::kMostAlternatives, tokenizer.size());
  check(!request.logprobs || (alternatives_ >= 0 && alternatives_ <= most),
        "log-probabilities can list 0 to {} alternatives, not {}", most, alternatives_);

  prompt_tokens = std::ssize(tokens);
  const int64_t scored = request.score_from.value_or(prompt_tokens);
  check(scored >= 1 && scored <= prompt_tokens,
        "scoring must start at a token from 1 to {}, not {}", prompt_tokens, scored);
  check(!embeds() || !request.score_from, "a request cannot both score and embed");
  next_prediction = pooling_ == Pooling::Mean ? 0 : scored - 1;
  end = embeds() ? prompt_tokens : prompt_tokens - 1 + answer_.most_tokens();
}

void Job::ask(BatchSampler& sampler, int64_t position) {
  if (draws_at(position)) {
    sampler.add_draw(sampler_, {tokens, prompt_tokens}, answer_.mask(), alternatives_);
  } else {
    sampler.add_given(tokens[position + 1], std::max(alternatives_, 0));
  }
}

void Job::receive(int64_t position, Draws& draws, int64_t row) {
  if (!draws_at(position)) {
    unsent_.prompt_logprobs.push_back(draws.scored(row, alternatives_));
    if (position + 1 == end) finish(answer_.limit_reason());
    return;
  }
  drawn_row = -1;
  tokens.push_back(draws.token(row));
  if (!prefill_seconds_) prefill_seconds_ = stopwatch_.lap() / 1e3;
  const std::optional<StopReason> reason = answer_.push(tokens.back(), unsent_);
  if (alternatives_ >= 0) unsent_.logprobs.push_back(draws.scored(row, alternatives_));
  if (reason) finish(*reason);
}

void Job::receive(int64_t position, std::span<const float> hidden) {
  pooled_.resize(hidden.size());
  std::ranges::transform(pooled_, hidden, pooled_.begin(), std::plus());
  if (position + 1 < end) return;
  const double length =
      std::sqrt(std::inner_product(pooled_.begin(), pooled_.end(), pooled_.begin(), 0.0));
  if (!std::isfinite(length)) throw NotFinite();
  for (const double value : pooled_)
    unsent_.embedding.push_back(length > 0 ? static_cast<float>(value / length) : 0);
  finish(StopReason::Limit);
}

Speculation Job::speculation() { return {{tokens, cache.get()}, &record_, end - next_prediction}; }

Verification Job::ask_to_verify(BatchSampler& sampler, int64_t drafts) {
  return {sampler, sampler_, {tokens, prompt_tokens}, drafts, &answer_, alternatives_};
}

int64_t Job::receive(const Verification& verification, Draws& draws, int64_t drafts) {
  tokens.resize(tokens.size() - drafts);
  const int64_t known = std::ssize(tokens);
  drafted_ += drafts;
  const int64_t kept = verification.accept(draws, [&](Token /*token*/, int64_t accepted) {
    if (accepted > 0) ++accepted_;
    receive(known - 1 + accepted, draws, verification.first_row() + accepted);
    return !ended_;
  });
  cache->keep(known + kept);
  next_prediction += kept;
  record_.note(drafts, kept);
  return kept;
}

void Job::flush() {
  if (ended_ || (unsent_.tokens.empty() && unsent_.prompt_logprobs.empty() && !unsent_.done))
    return;
  unsent_.reused_tokens = reused_tokens.value_or(0);
  channel_->send(unsent_);
  ended_ = unsent_.done;
  unsent_ = {};
}

void Job::finish(StopReason reason) {
  answer_.finish(reason, unsent_);
  const double seconds = stopwatch_.lap() / 1e3;
  unsent_.done = true;
  unsent_.prefill_tokens = reused_tokens ? prompt_tokens - *reused_tokens : 0;
  unsent_.prefill_seconds = prefill_seconds_.value_or(seconds);
  unsent_.decode_steps = std::max<int64_t>(std::ssize(tokens) - prompt_tokens - 1, 0);
  unsent_.decode_seconds = prefill_seconds_ ? seconds : 0;
  unsent_.drafted_tokens = drafted_;
  unsent_.accepted_tokens = accepted_;
  flush();
}

void Job::fail(std::exception_ptr error) {
  if (!std::exchange(ended_, true)) channel_->fail(std::move(error));
}

}  // namespace packdot
