// How many drafts pay. It goes by estimates and not by the clock, since the size of a pass decides
// its rounding, and the same request must give the same answer again.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "models/decoder.h"

namespace packdot {

/// Times, as shares of a decode step of one short sequence.
struct DraftCosts {
  /// `drafter` is the draft model, or the model itself for its MTP head, or null.
  static DraftCosts of(const Decoder& model, const Decoder* drafter);

  double pass = 0;          ///< that a pass with any drafts takes more
  double row = 0;           ///< that each row after the first adds
  double key = 0;           ///< that each cached token adds to its sequence's first row
  double key_again = 0;     ///< and to each of its drafts
  double drafter_step = 0;  ///< of the draft model or the MTP head
  std::function<int64_t(int64_t)> padded = std::identity();  ///< the rows that a pass really has
};

/// What one sequence could have verified.
struct DraftOffer {
  int64_t cached_tokens = 0;
  bool takes_steps = false;     ///< a step of the drafter for each draft
  std::vector<double> chances;  ///< of each draft, as in Acceptance
};

/// The number of each sequence's drafts, up to `room` in all, that gives the most tokens for the
/// time.
std::vector<int64_t> best_lengths(std::span<const DraftOffer> offers, const DraftCosts& costs,
                                  int64_t room);
/// `length` for each that offers as many, in their order while there is room.
std::vector<int64_t> equal_lengths(std::span<const DraftOffer> offers, int64_t length,
                                   int64_t room);

}  // namespace packdot
