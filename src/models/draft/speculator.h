#pragma once

#include <memory>
#include <optional>
#include <span>

#include "models/draft/lengths.h"
#include "models/draft/ngram_drafter.h"
#include "models/draft/stepwise_drafter.h"

namespace packdot {

/// What the drafts of one answer have shown. No answer learns from another.
struct DraftRecord {
  /// Follows a pass that has verified `count` drafts.
  void note(int64_t count, int64_t kept);

  NgramDrafter ngrams;
  Acceptance stepwise = Acceptance(0.7);  ///< of the draft model or the MTP head
  bool from_ngrams = false;               ///< the source of the latest proposal
  int64_t seen_tokens = 0;
};

/// An answer that the next pass continues by one token, and maybe by more.
struct Speculation : Proposal {
  DraftRecord* record = nullptr;
  int64_t most = 0;  ///< drafts that the answer has room for
};

/// Decides which answers get how many drafts from which source, and makes them.
class Speculator {
 public:
  /// `draft_model` is that of the options, or null.
  Speculator(Decoder& model, std::unique_ptr<Decoder> draft_model, const DraftOptions& options);

  bool is_on() const { return ngrams_ || stepwise_; }
  /// Of one sequence in a pass.
  int64_t most_drafts() const;

  /// Sets the lengths for all the answers of a pass, and returns whether any is above 0. It touches
  /// no cache.
  bool plan(std::span<Speculation> answers) const;
  /// Makes those drafts, or as many as the caches have room for.
  void propose(std::span<Speculation> answers);

 private:
  DraftOffer offer_of(Speculation& answer) const;

  const Decoder& model_;
  std::unique_ptr<Decoder> draft_model_;
  bool ngrams_;
  std::optional<StepwiseDrafter> stepwise_;
  int fixed_length_;
  DraftCosts costs_;
};

}  // namespace packdot
