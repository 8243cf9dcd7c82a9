#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"
#include "packdot/metadata.h"
#include "packdot/token.h"

namespace packdot {

/// The bytes [begin, end) of a text.
struct TextRange {
  size_t begin = 0;
  size_t end = 0;
};

struct EncodeOptions {
  /// Makes the result begin with the model's start token, if it has one, without doubling it.
  bool start = false;
  /// Turns spellings such as "<|im_end|>" into control tokens. Otherwise they are ordinary text.
  bool control = false;
  /// Where such spellings stay text even so. In order, and not overlapping.
  std::span<const TextRange> verbatim;
  /// Appends the end token, for the few models that want one after every plain text.
  bool end = false;
};

/// Why a model has no tokenizer, or nothing if it has one.
PACKDOT_API std::optional<std::string> why_no_tokenizer(const Metadata& metadata);

/// A model's byte-level or SentencePiece BPE. Copies share it, and any thread may use it.
class PACKDOT_API Tokenizer {
 public:
  explicit Tokenizer(const Metadata& metadata);

  /// The number of tokens.
  int size() const;
  /// The token that the model expects before every text, if any.
  std::optional<Token> start_token() const;
  /// The tokens with which the model ends an answer, in ascending order.
  std::span<const Token> end_tokens() const;
  /// What a token stands for, which may be part of a character. A control token gives its spelling.
  std::string_view bytes(Token token) const;
  /// Whether a TextStream gives nothing for it.
  bool is_hidden(Token token) const;

  /// Takes bytes that are not valid UTF-8 too, if the vocabulary has tokens for them.
  std::vector<Token> encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// The bytes of a whole text: the inverse of `encode`, up to the model's normalisation.
  std::string decode(std::span<const Token> tokens) const;

 private:
  friend class TextStream;
  struct State;
  std::shared_ptr<const State> state_;
};

/// Turns tokens into text as they arrive. Every result is whole UTF-8: an unfinished character is
/// held back, bytes that can form none become U+FFFD, and control tokens give nothing, except for
/// the marks around reasoning and tool calls.
class PACKDOT_API TextStream {
 public:
  /// Unless the tokens continue a text, the space that SentencePiece puts first is left out.
  explicit TextStream(Tokenizer tokenizer, bool continues = false);

  std::string push(Token token);
  /// Gives up on a character that is still unfinished.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  std::string pending_;
  bool skip_space_;
};

}  // namespace packdot
