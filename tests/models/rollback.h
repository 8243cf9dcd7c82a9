#pragma once

#include <gtest/gtest.h>

#include "models/logits.h"

namespace packdot {

/// Takes a sequence from `start` tokens to at least `end` by passes that accept some of their
/// drafts and take back others. Returns how far the logits after each few passes are from those
/// that `whole` gives the same text at once.
inline std::vector<float> errors_after_rollbacks(LanguageModel& model, LanguageModel& whole,
                                                 int start, size_t end) {
  constexpr Token kForced = 7;
  Sampler sampler({.temperature = 0, .logit_bias = {{kForced, 1000}}});
  Sequence sequence = model.new_sequence();
  run(model, sequence, random_tokens(start), Predict::None);
  std::vector<std::pair<size_t, Logits>> found;
  for (size_t turn = 0; sequence.tokens().size() < end; ++turn) {
    std::vector<Token> tokens = random_tokens(turn % 2 == 0 ? 4 : 8, turn);
    const size_t right = turn * 3 % 7 % tokens.size(), before = sequence.tokens().size();
    std::ranges::replace(tokens, kForced, 0);
    std::fill_n(tokens.begin() + 1, right, kForced);
    EXPECT_EQ(model.verify(sequence, tokens, sampler), std::vector(right + 1, kForced));
    EXPECT_EQ(sequence.tokens().size(), before + 1 + right);
    EXPECT_EQ(sequence.cached_tokens(), before + 1 + right) << "a rollback has cost tokens";
    if (turn % 2 == 1)
      found.emplace_back(before + 1 + right, run(model, sequence, random_tokens(1, turn)));
  }
  const Logits expected = run_alone(whole, sequence.tokens());
  std::vector<float> errors;
  errors.reserve(found.size());
  for (const auto& [position, logits] : found)
    errors.push_back(distance(logits, rows(expected, position)));
  return errors;
}

}  // namespace packdot
