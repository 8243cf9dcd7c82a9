#include "models/draft/verification.h"

namespace packdot {

Verification::Verification(BatchSampler& batch, Sampler& sampler, const History& history,
                           int64_t drafts, Answer* answer, int alternatives)
    : sampler_(sampler), first_row_(batch.rows()) {
  const std::span<const Token> guessed = history.tokens.last(drafts);
  const size_t known = history.tokens.size() - guessed.size();
  size_t draws = 0;
  const auto draw = [&](std::span<const uint32_t> mask) {
    batch.add_draw(sampler, {history.tokens.first(known + draws++), history.prompt_tokens}, mask,
                   alternatives);
  };
  if (answer != nullptr) {
    answer->for_each_mask(guessed, draw);
  } else {
    while (draws <= guessed.size()) draw({});
  }
  drafts_.assign(guessed.begin(), guessed.begin() + static_cast<ptrdiff_t>(draws - 1));
  while (batch.rows() <= first_row_ + drafts) batch.add_given(0);
}

int64_t Verification::accept(Draws& draws,
                             const std::function<bool(Token, int64_t accepted)>& take) const {
  for (int64_t accepted = 0;; ++accepted) {
    const Token token = draws.token(first_row_ + accepted);
    if (take(token, accepted) && accepted < std::ssize(drafts_) && token == drafts_[accepted])
      continue;
    sampler_.rewind(std::ssize(drafts_) - accepted);
    return accepted;
  }
}

}  // namespace packdot
