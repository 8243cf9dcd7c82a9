#pragma once

#include <bitset>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/tokenizer.h"

namespace packdot {

/// A token that is cut out of a text before any merging, with the flags of Hugging Face tokenizers.
struct AddedToken {
  std::string spelling;
  Token token = 0;
  bool control = false;
  bool lstrip = false;       ///< takes the white space before it
  bool rstrip = false;       ///< takes that after it
  bool single_word = false;  ///< is not found within a word
};

class AddedTokens {
 public:
  explicit AddedTokens(std::vector<AddedToken> tokens);

  bool empty() const { return tokens_.empty(); }

  /// Appends the tokens that `text` spells, and calls `between` for each stretch that is left, in
  /// order. Of `options`, `control` and `verbatim` count.
  void split(std::string_view text, const EncodeOptions& options, std::vector<Token>& tokens,
             const std::function<void(TextRange)>& between) const;

 private:
  /// The longest with which `text` begins, or null. A control token has at most `control_bytes`.
  const AddedToken* prefix_of(std::string_view text, size_t control_bytes) const;

  std::vector<AddedToken> tokens_;  ///< sorted by their spellings
  std::bitset<256> first_bytes_;
};

}  // namespace packdot
