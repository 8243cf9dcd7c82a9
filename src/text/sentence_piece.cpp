#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>

#include "core/check.h"
#include "text/merger.h"
#include "text/ranked_merges.h"
#include "text/tokenizer_model.h"
#include "text/unicode.h"

namespace packdot {
namespace {

namespace keys = tokenizer_keys;

std::string with_spaces(std::string_view spelling) {
  return replace_all(spelling, keys::kSpaceMark, " ");
}

size_t byte_pair(std::string_view text, size_t second) {
  return static_cast<uint8_t>(text[second - 1]) << 8 | static_cast<uint8_t>(text[second]);
}

std::vector<float> read_scores(const Metadata& metadata, int tokens) {
  std::vector<float> scores = metadata.reals(keys::kScores).value_or(std::vector<float>());
  check(std::ssize(scores) == tokens, "{} has {} entries for {} tokens", keys::kScores,
        scores.size(), tokens);
  for (Token token = 0; token < tokens; ++token)
    check(!std::isnan(scores[token]), "the score of token {} is not a number", token);
  return scores;
}

class SentencePieceModel final : public TokenizerModel {
 public:
  explicit SentencePieceModel(const Metadata& metadata)
      : TokenizerModel(metadata, with_spaces),
        unknown_(vocabulary().named(metadata, keys::kUnknown).value_or(kNoToken)),
        adds_space_(metadata.boolean(keys::kAddSpacePrefix)
                        .value_or(metadata.text(keys::kModel) != keys::kGemmaModel)),
        prepend_scheme_(metadata.text(keys::kPrependScheme)
                            .value_or(metadata.text(keys::kGgmlPrependScheme).value_or(""))) {
    if (metadata.text(keys::kModel) == keys::kGemmaModel) {
      merges_.emplace(metadata, vocabulary(), with_spaces);
    } else {
      scores_ = read_scores(metadata, vocabulary().size());
    }
    byte_tokens_.fill(kNoToken);
    for (Token token = 0; token < vocabulary().size(); ++token) {
      const std::string& bytes = vocabulary().bytes(token);
      if (vocabulary().type(token) == TokenType::Byte) {
        byte_tokens_[static_cast<uint8_t>(bytes[0])] = token;
      }
      for (size_t i = 1; i < bytes.size(); ++i) {
        joinable_.set(byte_pair(bytes, i));
      }
    }
  }

  bool adds_start() const override { return true; }
  bool adds_space() const override { return adds_space_; }

  /// With a scheme, spaces are marked by a pre-tokenizer instead.
  std::string normalize(std::string_view piece, bool starts) const override {
    if (!prepend_scheme_.empty()) return std::string(piece);
    return std::string(starts && adds_space_ ? keys::kSpaceMark : "") +
           replace_all(piece, " ", keys::kSpaceMark);
  }

  void encode(Stretch stretch, std::vector<Token>& tokens) const override {
    std::string spaced = with_spaces(stretch.text);
    const bool by_scheme =
        prepend_scheme_ == "always" || (prepend_scheme_ == "first" && stretch.first);
    if (adds_space_ &&
        (prepend_scheme_.empty() ? !stretch.normalized : by_scheme && spaced[0] != ' ')) {
      spaced.insert(spaced.begin(), ' ');
    }
    const std::string_view text = spaced;
    const auto find = [&](const Symbol& left, const Symbol& right) {
      if (merges_) return merges_->find(left, right);
      const Token token = vocabulary().find(text.substr(left.begin, right.end - left.begin));
      return token == kNoToken ? std::nullopt : std::optional(Merge{-scores_[token], token});
    };
    const auto emit = [&](const Symbol& symbol) {
      if (symbol.token != kNoToken) {
        tokens.push_back(symbol.token);
      } else {
        fall_back(text.substr(symbol.begin, symbol.end - symbol.begin), tokens);
      }
    };
    Merger merger;
    for (int32_t begin = 0; begin < std::ssize(text);) {
      const auto end = static_cast<int32_t>(begin + first_char(text.substr(begin)).size);
      merger.push({vocabulary().find(text.substr(begin, end - begin)), begin, end});
      if (end == std::ssize(text) || !joinable_[byte_pair(text, end)]) {
        merger.merge(find, emit);
      }
      begin = end;
    }
  }

 private:
  /// Encodes a character that has no token.
  void fall_back(std::string_view character, std::vector<Token>& tokens) const {
    const auto token_of = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
    if (std::ranges::count(character, kNoToken, token_of) == 0) {
      std::ranges::transform(character, std::back_inserter(tokens), token_of);
      return;
    }
    check(unknown_ != kNoToken, "the vocabulary has no token for the byte 0x{:02X}",
          static_cast<uint8_t>(character[0]));
    if (tokens.empty() || tokens.back() != unknown_) {
      tokens.push_back(unknown_);
    }
  }

  std::optional<RankedMerges> merges_;
  std::vector<float> scores_;  ///< without merges, any two tokens join whose bytes make a third
  Token unknown_;
  bool adds_space_;
  std::string prepend_scheme_;
  std::array<Token, 256> byte_tokens_{};
  /// The adjacent bytes found inside tokens. No merge crosses any other pair, so cutting the text
  /// there changes nothing and keeps the merger's heap small.
  std::bitset<1 << 16> joinable_;
};

}  // namespace

std::unique_ptr<TokenizerModel> sentence_piece_model(const Metadata& metadata) {
  return std::make_unique<SentencePieceModel>(metadata);
}

}  // namespace packdot
