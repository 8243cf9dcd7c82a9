// Speculative decoding: a pass verifies some guessed tokens, its *drafts*, besides the known one.
// docs/speculative-decoding.md helps to choose.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "packdot/checkpoint.h"
#include "packdot/export.h"

namespace packdot {

enum class DraftSource : uint8_t {
  Auto,  ///< DraftOptions::model if it is given; otherwise n-grams, and any MTP head
  None,
  Ngram,  ///< what followed the latest tokens earlier in the prompt or the answer
  Mtp,    ///< the model's own head for multi-token prediction
};

struct DraftOptions {
  static constexpr int kMostTokens = 15;
  /// In a model with recurrent layers, where each draft holds a state.
  static constexpr int kMostRecurrentTokens = 7;

  DraftSource source = DraftSource::Auto;
  /// A smaller model with the same vocabulary. It is needed only until the weights are loaded.
  std::shared_ptr<const Checkpoint> model;
  /// Drafts in each pass. 0: as many as are likely to pay, which may be none.
  int tokens = 0;
};

/// For "auto", "none", "ngram" or "mtp".
PACKDOT_API std::optional<DraftSource> find_draft_source(std::string_view name);

}  // namespace packdot
