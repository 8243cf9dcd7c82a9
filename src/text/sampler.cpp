#include "packdot/sampler.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numbers>

#include "core/check.h"
#include "ops/sample.h"

namespace packdot {
namespace {

/// What SplitMix64 adds to its state for each number.
constexpr uint64_t kSplitMixStep = 0x9E3779B97F4A7C15;

bool has_penalty(const SamplingOptions& options) {
  return options.penalty_window != 0 &&
         (options.repetition_penalty != 1 || options.presence_penalty != 0 ||
          options.frequency_penalty != 0);
}

SampleSettings filters_of(const SamplingOptions& options) {
  const auto divided = [](double value, float by) {
    return static_cast<float>(std::min<double>(value / by, FLT_MAX));
  };
  return {.scale = options.temperature > 0 ? divided(std::numbers::log2e, options.temperature) : 0,
          .top_k = options.top_k,
          .top_p = options.top_p,
          .min_p = options.min_p,
          .positive_factor = divided(1, options.repetition_penalty),
          .negative_factor = options.repetition_penalty};
}

void check_logits(std::span<const float> logits) {
  check(!logits.empty() && std::ssize(logits) <= kMostSampledLogits, "cannot sample from {} logits",
        logits.size());
  const auto bad = std::ranges::find_if_not(logits, [](float each) { return std::isfinite(each); });
  if (bad == logits.end()) return;
  fail("the logit of token {} is {}: the model's weights may be damaged", bad - logits.begin(),
       *bad);
}

}  // namespace

Sampler::Sampler(const SamplingOptions& options) : options_(options), random_state_(options.seed) {
  check(options.temperature >= 0 && std::isfinite(options.temperature),
        "the temperature must be finite and at least 0, not {}", options.temperature);
  check(options.top_k >= 0, "top-k must be at least 0, not {}", options.top_k);
  check(options.top_p >= 0 && options.top_p <= 1, "top-p must be from 0 to 1, not {}",
        options.top_p);
  check(options.min_p >= 0 && options.min_p <= 1, "min-p must be from 0 to 1, not {}",
        options.min_p);
  check(options.repetition_penalty > 0 && std::isfinite(options.repetition_penalty),
        "the repetition penalty must be finite and above 0, not {}", options.repetition_penalty);
  check(std::isfinite(options.presence_penalty) && std::isfinite(options.frequency_penalty),
        "the presence and frequency penalties must be finite");
  check(options.penalty_window >= -1, "the window of the penalties must be at least -1, not {}",
        options.penalty_window);
  for (const auto& [token, bias] : options.logit_bias) {
    check(bias < INFINITY, "the bias of token {} cannot be {}", token, bias);
    tally_of(token).bias = bias;
  }
  for (const Token token : options.suppressed) tally_of(token).bias = -INFINITY;
}

bool Sampler::penalizes() const {
  return has_penalty(options_) || !options_.suppressed.empty() || !options_.logit_bias.empty();
}

Sampler::Tally& Sampler::tally_of(Token token) {
  const auto [place, added] = places_.try_emplace(token, tallies_.size());
  if (added) tallies_.push_back({token});
  return tallies_[place->second];
}

void Sampler::follow(const History& history) {
  const auto count = [&](int64_t position, int32_t change) {
    Tally& tally = tally_of(followed_[position]);
    tally.seen += change;
    if (position >= followed_prompt_) tally.in_answer += change;
  };
  const auto count_last = [&, window = options_.penalty_window](int32_t change) {
    const int64_t last = std::ssize(followed_) - 1;
    count(last, change);
    if (window > 0 && last >= window) count(last - window, -change);
  };
  const int64_t common =
      history.prompt_tokens == followed_prompt_
          ? std::ranges::mismatch(followed_, history.tokens).in1 - followed_.begin()
          : 0;
  for (; std::ssize(followed_) > common; followed_.pop_back()) count_last(-1);
  followed_prompt_ = history.prompt_tokens;
  for (const Token token : history.tokens.subspan(common)) {
    followed_.push_back(token);
    count_last(1);
  }
}

SampleSettings Sampler::settings_for(const History& history, std::vector<LogitBias>& biases) {
  if (has_penalty(options_)) follow(history);
  SampleSettings settings = filters_of(options_);
  settings.first_bias = static_cast<int32_t>(biases.size());
  for (const auto& [token, bias, seen, in_answer] : tallies_) {
    // The product is exact in double, so it does not matter whether a compiler fuses the sum.
    const double penalty =
        in_answer > 0 ? options_.presence_penalty + double{options_.frequency_penalty} * in_answer
                      : 0;
    const auto offset = static_cast<float>(bias - penalty);
    const bool repeated = seen > 0 && options_.repetition_penalty != 1;
    if (repeated || offset != 0) biases.push_back({token, offset, repeated ? 1 : 0});
  }
  settings.biases = static_cast<int32_t>(biases.size()) - settings.first_bias;
  return settings;
}

/// The top half of SplitMix64.
uint32_t Sampler::next_uniform() {
  uint64_t bits = random_state_ += kSplitMixStep;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return static_cast<uint32_t>((bits ^ bits >> 31) >> 32);
}

SampleSettings Sampler::next(const History& history, std::vector<LogitBias>& biases) {
  SampleSettings settings = settings_for(history, biases);
  settings.uniform = next_uniform();
  return settings;
}

void Sampler::rewind(int64_t draws) { random_state_ -= kSplitMixStep * draws; }

void Sampler::penalize(std::span<float> logits, const History& history) {
  check_logits(logits);
  std::vector<LogitBias> biases;
  const SampleSettings settings = settings_for(history, biases);
  apply_biases(logits, biases, settings);
}

Token Sampler::sample(std::span<const float> logits, const History& history) {
  if (!penalizes()) return pick(logits);
  std::vector<float> changed(logits.begin(), logits.end());
  penalize(changed, history);
  return pick(changed);
}

Token Sampler::pick(std::span<const float> logits) {
  check_logits(logits);
  SampleSettings settings = filters_of(options_);
  settings.uniform = next_uniform();
  const auto keys = std::make_unique_for_overwrite<uint64_t[]>(logits.size());
  const Token token = draw_token(logits, settings, keys.get());
  check(token >= 0, "no token is allowed");
  return token;
}

}  // namespace packdot
