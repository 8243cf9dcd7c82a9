#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "packdot/export.h"
#include "packdot/ops.h"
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
  std::vector<Token> suppressed;      ///< are never picked
  std::map<Token, float> logit_bias;  ///< is added to the logits, with the penalties
};

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

/// Log-probabilities are natural, and the model's own: before penalties, masks and the temperature.
struct ScoredToken {
  Token token = 0;
  float logprob = 0;
  std::vector<TokenLogprob> alternatives;  ///< the likeliest tokens in its place, in order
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

  /// Whether there are penalties, biases or suppressed tokens.
  bool penalizes() const;

  /// Refuses logits that are not finite.
  Token sample(std::span<const float> logits, const History& history = {});

  /// The two steps of `sample`.
  void penalize(std::span<float> logits, const History& history);
  Token pick(std::span<const float> logits);

  /// The next draw, as a row of a Sample op. Its biases are appended to `biases`. It is quickest if
  /// the history begins as the last one did.
  SampleSettings next(const History& history, std::vector<LogitBias>& biases);
  /// Takes back the latest draws, whose random numbers then come again.
  void rewind(int64_t draws);

 private:
  /// What changes one token's logit.
  struct Tally {
    Token token;
    float bias = 0;
    int32_t seen = 0;  ///< times in the window
    int32_t in_answer = 0;
  };

  Tally& tally_of(Token token);
  void follow(const History& history);
  /// All but the random number.
  SampleSettings settings_for(const History& history, std::vector<LogitBias>& biases);
  uint32_t next_uniform();

  SamplingOptions options_;
  uint64_t random_state_;
  std::vector<Token> followed_;  ///< the history that the tallies are of
  int64_t followed_prompt_ = 0;
  std::vector<Tally> tallies_;
  std::unordered_map<Token, size_t> places_;  ///< in tallies_
};

}  // namespace packdot
