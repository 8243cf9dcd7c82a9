#include "packdot/prompts.h"

#include "core/check.h"
#include "io/sampling_keys.h"

namespace packdot {

Prompts::Prompts(const Metadata& metadata) : tokenizer_(metadata), grammars_(tokenizer_) {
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

const ChatTemplate& Prompts::chat() const {
  check(chat_.has_value(), "{}", refusal_);
  return *chat_;
}

}  // namespace packdot
