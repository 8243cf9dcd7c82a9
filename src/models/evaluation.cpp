#include "packdot/evaluate.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/check.h"
#include "core/parallel.h"
#include "models/check_token.h"

namespace packdot {
namespace {

/// Predictions fetched at once, which bounds the memory that a long context takes.
constexpr int64_t kSliceTokens = 256;

class Distribution {
 public:
  explicit Distribution(std::span<const float> logits)
      : logits_(logits), best_(std::ranges::max_element(logits) - logits.begin()) {
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - logits[best_]);
    log_total_ = logits[best_] + std::log(total);
  }

  int64_t best() const { return best_; }
  double log_probability(size_t token) const { return logits_[token] - log_total_; }

  /// KL(this ‖ other).
  double divergence_from(const Distribution& other) const {
    double sum = 0;
    for (size_t token = 0; token < logits_.size(); ++token) {
      const double own = log_probability(token);
      sum += std::exp(own) * (own - other.log_probability(token));
    }
    return std::max(sum, 0.0);
  }

 private:
  std::span<const float> logits_;
  int64_t best_;
  double log_total_;
};

/// Sums over scored tokens.
struct Scores {
  int64_t count = 0;
  double loss = 0;
  double squared_loss = 0;
  double reference_loss = 0;
  double divergence = 0;
  int64_t agreements = 0;

  void add(const Scores& other) {
    count += other.count;
    loss += other.loss;
    squared_loss += other.squared_loss;
    reference_loss += other.reference_loss;
    divergence += other.divergence;
    agreements += other.agreements;
  }

  void summarise(Evaluation& result) const {
    const auto n = static_cast<double>(count);
    const double variance = std::max(0.0, squared_loss / n - std::pow(loss / n, 2));
    result.scored_tokens = count;
    result.perplexity = std::exp(loss / n);
    result.perplexity_error = result.perplexity * std::sqrt(variance / std::max(1.0, n - 1));
    result.reference_perplexity = std::exp(reference_loss / n);
    result.kl_divergence = divergence / n;
    result.top1_agreement = static_cast<double>(agreements) / n;
  }
};

Scores score(Token next, std::span<const float> logits, std::span<const float> reference_logits) {
  const Distribution own(logits);
  const double loss = -own.log_probability(next);
  if (reference_logits.empty()) return {1, loss, loss * loss};
  const Distribution reference(reference_logits);
  return {.count = 1,
          .loss = loss,
          .squared_loss = loss * loss,
          .reference_loss = -reference.log_probability(next),
          .divergence = reference.divergence_from(own),
          .agreements = reference.best() == own.best() ? 1 : 0};
}

Scores score_chunk(LanguageModel& model, std::span<const Token> chunk,
                   const EvaluationOptions& options) {
  Sequence sequence = model.new_sequence();
  std::optional<Sequence> reference_sequence;
  if (options.reference != nullptr) reference_sequence = options.reference->new_sequence();
  std::vector<float> logits;
  std::vector<float> reference_logits;
  const auto feed = [&](std::span<const Token> tokens, Predict predict) {
    logits = model.logits({{{&sequence, tokens, predict}}});
    if (options.reference == nullptr) return;
    reference_logits = options.reference->logits({{{&*reference_sequence, tokens, predict}}});
  };

  const int64_t last = std::ssize(chunk) - 1;
  const int64_t first_scored = std::min<int64_t>(std::ssize(chunk) / 2, last - 1);
  feed(chunk.first(first_scored), Predict::None);
  Scores total;
  for (int64_t first = first_scored; first < last; first += kSliceTokens) {
    const int64_t count = std::min(kSliceTokens, last - first);
    feed(chunk.subspan(first, count), Predict::All);
    const auto row = [&](std::span<const float> all, int64_t i) {
      return all.subspan(i * (all.size() / count), all.size() / count);
    };
    std::vector<Scores> scores(count);
    parallel_for(count, 1, options.threads, [&](int64_t i, int64_t /*end*/) {
      scores[i] = score(chunk[first + i + 1], row(logits, i), row(reference_logits, i));
    });
    for (const Scores& each : scores) total.add(each);
  }
  return total;
}

}  // namespace

Evaluation evaluate(LanguageModel& model, std::span<const Token> text,
                    const EvaluationOptions& options,
                    const std::function<void(const Evaluation&)>& progress) {
  const int vocabulary = model.config().vocabulary;
  check(text.size() >= 2, "the text must have at least 2 tokens to be scored, not {}", text.size());
  check(model.context() >= 2, "a context of {} leaves no token to score", model.context());
  for (const Token token : text) check_token(token, vocabulary);
  if (options.reference != nullptr) {
    check(options.reference->config().vocabulary == vocabulary,
          "the reference has a vocabulary of {}, but the model one of {}",
          options.reference->config().vocabulary, vocabulary);
  }

  const int64_t size = std::min<int64_t>(model.context(), std::ssize(text));
  Evaluation result = {.total_chunks = std::ssize(text) / size};
  if (options.chunks > 0) result.total_chunks = std::min(result.total_chunks, options.chunks);
  Scores total;
  while (result.chunks < result.total_chunks) {
    const auto part = text.subspan(result.chunks++ * size, size);
    std::vector<Token> chunk(part.begin(), part.end());
    chunk.front() = options.start_token.value_or(chunk.front());
    total.add(score_chunk(model, chunk, options));
    total.summarise(result);
    if (progress) progress(result);
  }
  return result;
}

}  // namespace packdot
