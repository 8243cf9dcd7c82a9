// Running a TinyModel, and comparing what comes out.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "models/tiny_model.h"
#include "packdot/language_model.h"

namespace packdot {

using Logits = std::vector<float>;
using Tokens = std::span<const Token>;

// With F32 weights, devices differ by f32 rounding, and by the rare key or code that it tips to its
// neighbour. Reading one page from the wrong copy moves logits by more than 0.02.
inline constexpr float kFloatBound = 0.01F;

inline Logits run(LanguageModel& model, Sequence& sequence, Tokens tokens,
                  Predict predict = Predict::All) {
  return model.logits({{{&sequence, tokens, predict}}});
}

inline Logits run_alone(LanguageModel& model, Tokens tokens, Predict predict = Predict::All) {
  Sequence sequence = model.new_sequence();
  return run(model, sequence, tokens, predict);
}

inline std::span<const float> rows(const Logits& logits, size_t first, size_t count = 1) {
  return std::span(logits).subspan(first * TinyModel::kVocabulary, count * TinyModel::kVocabulary);
}

inline float distance(std::span<const float> a, std::span<const float> b) {
  if (a.size() != b.size()) return INFINITY;
  float largest = 0;
  for (size_t i = 0; i < a.size(); ++i) largest = std::max(largest, std::abs(a[i] - b[i]));
  return largest;
}

}  // namespace packdot
