#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "packdot/metadata.h"
#include "text/vocabulary.h"

namespace packdot {

/// Text between added tokens. It is not empty.
struct Stretch {
  std::string_view text;
  bool first = false;       ///< it begins the whole text
  bool normalized = false;  ///< it has been through TokenizerModel::normalize
};

/// One family of tokenizers: how it spells tokens, and how it encodes the text between added ones.
class TokenizerModel {
 public:
  TokenizerModel(const Metadata& metadata, Unspell unspell) : vocabulary_(metadata, unspell) {}
  virtual ~TokenizerModel() = default;

  const Vocabulary& vocabulary() const { return vocabulary_; }
  /// Whether texts begin with the start token, where the metadata does not say.
  virtual bool adds_start() const = 0;
  /// Whether a space is put before a text.
  virtual bool adds_space() const = 0;
  /// What the model's normalizer makes of a piece of a stretch, which it `starts` or continues.
  virtual std::string normalize(std::string_view piece, bool starts) const = 0;
  /// Appends the tokens of a stretch.
  virtual void encode(Stretch stretch, std::vector<Token>& tokens) const = 0;

 private:
  Vocabulary vocabulary_;
};

std::unique_ptr<TokenizerModel> byte_level_model(const Metadata& metadata);
std::unique_ptr<TokenizerModel> sentence_piece_model(const Metadata& metadata);

}  // namespace packdot
