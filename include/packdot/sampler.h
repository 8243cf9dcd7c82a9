#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "packdot/export.h"
#include "packdot/token.h"

namespace packdot {

/// The penalties apply first, and then the first four settings in their order, as in transformers.
struct SamplingOptions {
  float temperature = 0.7F;  ///< 0: always the likeliest token
  int top_k = 40;            ///< keeps this many of the likeliest tokens; 0: all
  float top_p = 0.95F;       ///< keeps the fewest whose probabilities add up to this
  float min_p = 0.05F;       ///< drops those less likely than this times the likeliest
  uint64_t seed = 0;

  /// Divides the positive logits of the tokens in the prompt or the answer, and multiplies the
  /// negative ones.
  float repetition_penalty = 1;
  float presence_penalty = 0;   ///< is taken from the logits of the tokens in the answer
  float frequency_penalty = 0;  ///< the same, for each time that they occur
  int penalty_window = -1;      ///< the penalties see only this many of the latest tokens; -1: all
  std::vector<Token> suppressed;  ///< are never picked
};

/// The tokens before the one that is picked.
struct History {
  std::span<const Token> tokens;
  int64_t prompt_tokens = 0;  ///< the rest are the answer
};

/// Picks tokens at random. The same seed and logits give the same tokens on every platform.
class PACKDOT_API Sampler {
 public:
  explicit Sampler(const SamplingOptions& options = {});

  /// Whether it always picks the likeliest token after the penalties, the first on a tie.
  bool is_greedy() const { return options_.temperature == 0 || options_.top_k == 1; }

  const SamplingOptions& options() const { return options_; }

  /// Whether there are penalties or suppressed tokens.
  bool penalizes() const;

  /// Refuses logits that are not finite.
  Token sample(std::span<const float> logits, const History& history = {});

  /// The two steps of `sample`, for a caller that has only some of the logits. Then `tokens` says
  /// whose they are, in ascending order, and `pick` gives an index among them.
  void penalize(std::span<float> logits, const History& history,
                std::span<const Token> tokens = {}) const;
  Token pick(std::span<const float> logits);

 private:
  SamplingOptions options_;
  uint64_t random_state_;
};

}  // namespace packdot
