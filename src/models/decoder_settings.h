#pragma once

#include "packdot/checkpoint.h"
#include "packdot/language_model.h"
#include "packdot/rope.h"
#include "packdot/tokenizer.h"

namespace packdot {

/// Everything about a decoder but its weights.
struct DecoderSettings : ModelConfig {
  /// Refuses other architectures, and settings that the decoder would not honour.
  explicit DecoderSettings(const Checkpoint& checkpoint);
  /// All but the size of the vocabulary.
  explicit DecoderSettings(const Metadata& metadata);

  /// Refuses a context in which the model's window would matter.
  void check_context(int context) const;

  int64_t q_width() const { return int64_t{heads} * head_size; }
  int64_t kv_width() const { return int64_t{kv_heads} * head_size; }

  RopeSettings rope;
  RopePairing pairing = RopePairing::Halves;
  bool qk_norm = false;
  float attention_scale = 0;  ///< as in Attention
  int window = 0;             ///< the latest tokens that a query may see; 0: all
};

void check_vocabulary(const Tokenizer& tokenizer, const ModelConfig& config);

}  // namespace packdot
