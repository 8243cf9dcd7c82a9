#pragma once

#include <cstdint>
#include <span>

#include "packdot/export.h"
#include "packdot/token.h"

namespace packdot {

/// The settings apply in this order, as in transformers.
struct SamplingOptions {
  float temperature = 0.7F;  ///< 0: always the likeliest token
  int top_k = 40;            ///< keeps this many of the likeliest tokens; 0: all
  float top_p = 0.95F;       ///< keeps the fewest whose probabilities add up to this
  float min_p = 0.05F;       ///< drops those less likely than this times the likeliest
  uint64_t seed = 0;
};

/// Picks tokens at random. The same seed and logits give the same tokens on every platform.
class PACKDOT_API Sampler {
 public:
  explicit Sampler(const SamplingOptions& options = {});

  /// Whether it always picks the likeliest token, the first on a tie.
  bool is_greedy() const { return options_.temperature == 0 || options_.top_k == 1; }

  const SamplingOptions& options() const { return options_; }

  /// Refuses logits that are not finite.
  Token sample(std::span<const float> logits);

 private:
  SamplingOptions options_;
  uint64_t random_state_;
};

}  // namespace packdot
