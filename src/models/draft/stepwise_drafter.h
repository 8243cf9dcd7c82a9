#pragma once

#include <span>
#include <vector>

#include "models/decoder.h"

namespace packdot {

/// One sequence's drafts for the next pass.
struct Proposal {
  std::span<const Token> tokens;   ///< of which no pass has run the last
  SequenceCache* cache = nullptr;  ///< has grown to hold them, and grows by the drafts
  int64_t length = 0;              ///< the drafts that it wants, of which fewer may fit
  std::vector<Token> drafts;
};

/// Drafts greedily, with a step of a draft model or of the MTP head for each token. A step takes
/// its tokens from the one before on the device, so the host waits only once.
class StepwiseDrafter {
 public:
  /// `drafter` is a draft model, or the model itself for its head.
  StepwiseDrafter(Decoder& drafter, const Decoder& model);

  const Decoder& decoder() const { return drafter_; }
  void propose(std::span<Proposal* const> proposals);

 private:
  SequenceCache& cache_of(const Proposal& proposal) const;
  /// Gives the draft model all but the last few tokens, and returns the piece with those. It has
  /// none if there is no room.
  Piece catch_up(const Proposal& proposal);
  void run_steps(std::span<Proposal* const> proposals);

  Decoder& drafter_;
  bool is_mtp_;
  int vocabulary_;  ///< of the model
  Buffer drafted_;  ///< the tokens of one step after another
};

}  // namespace packdot
