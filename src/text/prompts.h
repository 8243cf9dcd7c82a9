#pragma once

#include <optional>
#include <string>

#include "core/check.h"
#include "packdot/chat.h"

namespace packdot {

/// A tokenizer with its chat template. A model without a usable template still has a tokenizer, so
/// that refusal waits until someone asks.
class Prompts {
 public:
  explicit Prompts(const Metadata& metadata) : tokenizer_(metadata) {
    try {
      chat_.emplace(metadata, tokenizer_);
    } catch (const Error& error) {
      refusal_ = error.what();
    }
  }

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const ChatTemplate& chat() const {
    check(chat_.has_value(), "{}", refusal_);
    return *chat_;
  }

 private:
  Tokenizer tokenizer_;
  std::optional<ChatTemplate> chat_;
  std::string refusal_;
};

}  // namespace packdot
