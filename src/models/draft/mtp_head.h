#pragma once

#include <functional>

#include "models/cached_pass.h"
#include "models/layer.h"

namespace packdot {

/// A head for multi-token prediction, as Qwen3.5 has. It is one more layer, with pages beside those
/// of the others. At each position it takes the token, and the final hidden state of the position
/// before. So its keys depend on no later token, and are shared and cut like any others.
///
/// It keeps the hidden states of the latest pass only. A sequence that goes on from elsewhere, as
/// from a cached prefix, gets zeros for one position, as every sequence does for its first.
class MtpHead {
 public:
  /// `embedding` and `head` are the model's, and `most` bounds the padded rows of a pass.
  MtpHead(WeightLoader& loader, Projection embedding, Projection head, const PassSize& most);

  /// Fills in, on the host, where each token finds the hidden state before it.
  void fill(const PassIndices& indices, std::span<const Piece> pieces, bool of_mtp);
  /// Caches the head's keys and values for the tokens of a pass, whose final hidden states
  /// `add_final_norm` writes to where it is told.
  void follow(ProgramBuilder& builder, CachedPass& pass,
              const std::function<void(const Tensor&)>& add_final_norm) const;
  /// A pass of its own, in which its outputs stand in for the next hidden states.
  void add_step(ProgramBuilder& builder, CachedPass& pass, const Tensor& logits) const;

 private:
  /// Returns what enters the layer.
  Tensor add_input(ProgramBuilder& builder, const CachedPass& pass) const;
  /// Of the token before a piece, or -1.
  int32_t row_before(const Piece& piece, bool of_mtp) const;

  Projection embedding_;
  Buffer embedding_norm_;
  Buffer hidden_norm_;
  Projection projection_;
  MixerHalf mixer_;
  FeedForwardHalf feed_forward_;
  Projection head_;

  /// Three runs of rows: each sequence's last from the pass before, those of the latest pass, and
  /// the outputs of the latest step.
  Buffer hidden_;
  int64_t first_of_pass_;
  int64_t first_of_step_;
  uint64_t passes_ = 1;
};

}  // namespace packdot
