#pragma once

#include "models/tiny_model.h"
#include "packdot/engine.h"
#include "text/vocabularies.h"

namespace packdot {

/// With a tokenizer of bytes, which has no end token.
inline Checkpoint speaking(Checkpoint model = TinyModel().checkpoint()) {
  const Metadata tokenizer = byte_metadata(kVocabulary);
  for (const auto& [key, value] : tokenizer.entries()) model.metadata.set(key, value);
  return model;
}

/// Its output head favours 'a' to 'd' by far, so that random guesses among them are often right.
inline Checkpoint with_few_tokens(Checkpoint model) {
  std::vector<float> bias(kVocabulary, -20);
  std::fill(&bias['a'], &bias['e'], 0);
  set_tensor(model, "output.bias", {kVocabulary}, bias);
  return model;
}

inline Request request_for(std::vector<Token> prompt, int64_t tokens, uint64_t seed = 0) {
  return {{std::move(prompt),
           {.temperature = 1, .top_k = 0, .top_p = 0.9F, .seed = seed},
           {.max_tokens = tokens}},
          2};
}

inline std::vector<Token> joined(std::vector<Token> tokens, std::span<const Token> more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
  return tokens;
}

}  // namespace packdot
