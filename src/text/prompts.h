#pragma once

#include <optional>
#include <string>

#include "core/check.h"
#include "io/sampling_keys.h"
#include "packdot/chat.h"

namespace packdot {

/// A tokenizer with its chat template, and the makers' sampling settings. A model without a usable
/// template still has a tokenizer, so that refusal waits until someone asks.
class Prompts {
 public:
  explicit Prompts(const Metadata& metadata) : tokenizer_(metadata) {
    for (const auto& [key, value] : metadata.entries()) {
      if (key.starts_with(sampling_keys::kPrefix) || key == sampling_keys::kSuppressed)
        sampling_.set(key, value);
    }
    try {
      chat_.emplace(metadata, tokenizer_);
    } catch (const Error& error) {
      refusal_ = error.what();
    }
  }

  const Tokenizer& tokenizer() const { return tokenizer_; }
  /// What answer_options reads.
  const Metadata& sampling() const { return sampling_; }
  const ChatTemplate& chat() const {
    check(chat_.has_value(), "{}", refusal_);
    return *chat_;
  }

 private:
  Tokenizer tokenizer_;
  Metadata sampling_;
  std::optional<ChatTemplate> chat_;
  std::string refusal_;
};

}  // namespace packdot
