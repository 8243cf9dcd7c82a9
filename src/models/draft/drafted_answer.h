#pragma once

#include <functional>

#include "models/answer.h"
#include "models/draft/speculator.h"

namespace packdot {

/// What a LanguageModel needs of an answer to verify drafts for it.
struct DraftedAnswer {
  Sampler& sampler;
  int64_t prompt_tokens;
  std::function<bool(Token)> take;  ///< gets each pick, and returns whether the answer goes on
  Answer* masks = nullptr;
  DraftRecord* record = nullptr;  ///< these two as in Speculation
  int64_t most = 0;

  // Written by the pass.
  int64_t drafted = 0;
  int64_t accepted = 0;
};

}  // namespace packdot
