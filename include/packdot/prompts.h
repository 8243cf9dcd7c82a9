#pragma once

#include <optional>
#include <string>

#include "packdot/chat.h"
#include "packdot/export.h"
#include "packdot/metadata.h"
#include "packdot/tokenizer.h"

namespace packdot {

/// All that answering needs of a model's metadata, so that the rest can go: the tokenizer, the chat
/// template, a compiler of grammars and the makers' sampling settings.
class PACKDOT_API Prompts {
 public:
  explicit Prompts(const Metadata& metadata);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  /// What answer_options reads.
  const Metadata& sampling() const { return sampling_; }
  const GrammarCompiler& grammars() const { return grammars_; }
  /// A model without a usable template still has a tokenizer, so that refusal waits until now.
  const ChatTemplate& chat() const;

 private:
  Tokenizer tokenizer_;
  GrammarCompiler grammars_;
  Metadata sampling_;
  std::optional<ChatTemplate> chat_;
  std::string refusal_;
};

}  // namespace packdot
