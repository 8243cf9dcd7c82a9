// How well a model predicts a text, by llama-perplexity's method so that the figures compare.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "packdot/export.h"
#include "packdot/language_model.h"

namespace packdot {

struct EvaluationOptions {
  int64_t chunks = 0;  ///< most chunks; 0: all
  /// Replaces the first token of every chunk.
  std::optional<Token> start_token;
  /// A model with the same vocabulary, and a context at least as long.
  LanguageModel* reference = nullptr;
  int threads = 0;
};

struct Evaluation {
  int64_t chunks = 0;
  int64_t total_chunks = 0;
  int64_t scored_tokens = 0;
  double perplexity = 0;
  double perplexity_error = 0;  ///< one standard error

  // Only with a reference:
  double reference_perplexity = 0;
  double kl_divergence = 0;   ///< the mean of KL(reference ‖ model), in nats
  double top1_agreement = 0;  ///< the share of tokens at which both find the same one likeliest
};

/// Cuts `text` into chunks of the model's context, drops what is left over, and scores the second
/// half of each. A shorter text is one chunk. `progress` is told the figures after each chunk.
PACKDOT_API Evaluation evaluate(LanguageModel& model, std::span<const Token> text,
                                const EvaluationOptions& options = {},
                                const std::function<void(const Evaluation&)>& progress = {});

}  // namespace packdot
