#pragma once

#include <functional>
#include <vector>

#include "models/answer.h"
#include "models/batch_sampler.h"

namespace packdot {

/// One answer's rows of a pass with drafts. Each row draws just as a pass of its own would have,
/// with the same random number, penalties and mask, and a draft is accepted if it is what was
/// drawn. So drafts change only how soon the tokens come.
class Verification {
 public:
  /// Adds a row for the last known token of `history`, and for each of the `drafts` that end it.
  /// Without an `answer` there are no masks. The sampler must outlive it.
  Verification(BatchSampler& batch, Sampler& sampler, const History& history, int64_t drafts,
               Answer* answer, int alternatives = -1);

  /// Gives `take` the token of each row that follows accepted drafts only, and how many those are,
  /// until it returns false. Returns the last such count.
  int64_t accept(Draws& draws, const std::function<bool(Token, int64_t accepted)>& take) const;

  int64_t first_row() const { return first_row_; }

 private:
  Sampler& sampler_;
  std::vector<Token> drafts_;  ///< those that have a draw after them
  int64_t first_row_;
};

}  // namespace packdot
