#include "packdot/sampler.h"

#include <algorithm>
#include <bitset>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <optional>
#include <vector>

#include "core/check.h"

namespace packdot {
namespace {

/// Probabilities are integers, with this for the likeliest token. Their sums are then exact, and do
/// not depend on the order in which a library's selection leaves them.
constexpr int kWeightBits = 38;
constexpr size_t kMaxLogits = size_t{1} << 24;

struct Candidate {
  float logit;
  Token token;
  uint64_t weight = 0;
};

constexpr auto kLikelier = [](const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
};

/// SplitMix64, as a number in [0, 1).
double next_uniform(uint64_t& state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return static_cast<double>((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

/// 2^(kWeightBits - drop), to about 1e-7. The C library's exp differs between platforms.
uint64_t weight_of(double drop) {
  if (drop > kWeightBits) {
    return 0;
  }
  const int whole = static_cast<int>(drop);
  const double x = (whole - drop) * std::numbers::ln2;
  double series = 1;
  for (int term = 9; term > 0; --term) {
    series = 1 + series * (x * (1.0 / term));
  }
  return static_cast<int64_t>(series * static_cast<double>(int64_t{1} << (kWeightBits - whole)));
}

uint64_t total_weight(std::span<const Candidate> candidates) {
  uint64_t total = 0;
  for (const Candidate& candidate : candidates) {
    total += candidate.weight;
  }
  return total;
}

/// The `count` likeliest tokens, in no order. Most logits cost one comparison.
std::vector<Candidate> likeliest(std::span<const float> logits, size_t count) {
  const size_t room = std::min(2 * count, logits.size());
  std::vector<Candidate> kept;
  kept.reserve(room);
  float floor = -INFINITY;
  const auto prune = [&] {
    if (kept.size() > count) {
      std::ranges::nth_element(kept, kept.begin() + static_cast<ptrdiff_t>(count) - 1, kLikelier);
      kept.resize(count);
      floor = kept.back().logit;
    }
  };
  for (Token token = 0; token < std::ssize(logits); ++token) {
    const float logit = logits[token];
    check(std::isfinite(logit), "the logit of token {} is {}: the model's weights may be damaged",
          token, logit);
    if (logit > floor) {
      kept.push_back({logit, token});
      if (kept.size() == room) {
        prune();
      }
    }
  }
  prune();
  return kept;
}

/// The rank, likeliest first, at which the running sum of weights passes `mass`; or the last. It
/// moves that candidate there and the likelier ones before it, in linear time.
size_t select_by_mass(std::span<Candidate> candidates, uint64_t mass) {
  std::span<Candidate> range = candidates;
  while (range.size() > 1) {
    const size_t half = range.size() / 2;
    std::ranges::nth_element(range, range.begin() + static_cast<ptrdiff_t>(half), kLikelier);
    const uint64_t first_half = total_weight(range.first(half));
    if (first_half > mass) {
      range = range.first(half);
    } else {
      range = range.subspan(half);
      mass -= first_half;
    }
  }
  return range.data() - candidates.data();
}

/// Where a token's logit is, among all of them or among those of some tokens.
class Places {
 public:
  Places(size_t count, std::span<const Token> tokens) : count_(count), tokens_(tokens) {
    check(tokens.empty() || tokens.size() == count, "{} logits cannot belong to {} tokens", count,
          tokens.size());
    for (const Token token : tokens) maybe_.set(token % maybe_.size());
  }

  std::optional<size_t> of(Token token) const {
    size_t place = token;
    if (!tokens_.empty()) {
      if (!maybe_[token % maybe_.size()]) return std::nullopt;
      place = std::ranges::lower_bound(tokens_, token) - tokens_.begin();
    }
    const bool found = place < count_ && (tokens_.empty() || tokens_[place] == token);
    return found ? std::optional(place) : std::nullopt;
  }

 private:
  size_t count_;
  std::span<const Token> tokens_;
  std::bitset<1 << 14> maybe_;  ///< spares most of a long history the search
};

uint64_t share(double fraction, uint64_t weight) {
  return static_cast<uint64_t>(fraction * static_cast<double>(weight));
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
}

bool Sampler::penalizes() const {
  const bool any = options_.repetition_penalty != 1 || options_.presence_penalty != 0 ||
                   options_.frequency_penalty != 0;
  return (any && options_.penalty_window != 0) || !options_.suppressed.empty();
}

void Sampler::penalize(std::span<float> logits, const History& history,
                       std::span<const Token> tokens) const {
  const Places places(logits.size(), tokens);
  const int64_t length = std::ssize(history.tokens);
  const int64_t window =
      options_.penalty_window < 0 ? length : std::min<int64_t>(options_.penalty_window, length);
  std::vector<int32_t> in_answer(logits.size(), -1);  // -1 if it is not in the prompt either
  for (int64_t i = length - window; i < length; ++i) {
    if (const auto place = places.of(history.tokens[i])) {
      in_answer[*place] = std::max(in_answer[*place], 0) + (i >= history.prompt_tokens ? 1 : 0);
    }
  }
  for (size_t place = 0; place < logits.size(); ++place) {
    const int32_t count = in_answer[place];
    if (count < 0) continue;
    float& logit = logits[place];
    logit = logit > 0 ? logit / options_.repetition_penalty : logit * options_.repetition_penalty;
    if (count > 0)
      logit -= options_.presence_penalty + options_.frequency_penalty * static_cast<float>(count);
  }
  for (const Token token : options_.suppressed) {
    const auto place = places.of(token);
    if (place && std::isfinite(logits[*place])) logits[*place] = -FLT_MAX;
  }
}

Token Sampler::sample(std::span<const float> logits, const History& history) {
  if (!penalizes()) return pick(logits);
  std::vector<float> changed(logits.begin(), logits.end());
  penalize(changed, history);
  return pick(changed);
}

Token Sampler::pick(std::span<const float> logits) {
  check(!logits.empty() && logits.size() <= kMaxLogits, "cannot sample from {} logits",
        logits.size());
  if (is_greedy()) {
    return likeliest(logits, 1)[0].token;
  }
  std::vector<Candidate> candidates =
      likeliest(logits, options_.top_k > 0 ? options_.top_k : logits.size());
  const double top = std::ranges::min(candidates, kLikelier).logit;
  const double scale = std::numbers::log2e / options_.temperature;
  for (Candidate& candidate : candidates) {
    candidate.weight = weight_of((top - candidate.logit) * scale);
  }

  // Tokens below an even share of what top-p leaves out cannot be among those that it keeps.
  const uint64_t total = total_weight(candidates);
  const uint64_t top_weight = weight_of(0);
  const uint64_t least =
      std::max({uint64_t{1}, share(options_.min_p, top_weight),
                std::min(top_weight, share(1.0 - options_.top_p, total / candidates.size()))});
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < least; });
  if (options_.top_p < 1) {
    const uint64_t mass = std::max<uint64_t>(share(options_.top_p, total), 1);
    candidates.resize(select_by_mass(candidates, mass - 1) + 1);
  }
  const uint64_t drawn = share(next_uniform(random_state_), total_weight(candidates));
  return candidates[select_by_mass(candidates, drawn)].token;
}

}  // namespace packdot
