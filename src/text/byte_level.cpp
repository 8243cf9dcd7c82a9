#include <algorithm>
#include <array>
#include <span>

#include "core/check.h"
#include "io/pre_tokenizers.h"
#include "text/merger.h"
#include "text/pattern.h"
#include "text/ranked_merges.h"
#include "text/tokenizer_model.h"
#include "text/unicode.h"

namespace packdot {
namespace {

namespace keys = tokenizer_keys;

/// The byte that each character of a spelling stands for, or -1. Visible bytes stand for
/// themselves, and the other 68 are spelled, in order, from U+0100 on.
constexpr auto kSpelledBytes = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  int next = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    bytes[visible ? byte : next++] = byte;
  }
  return bytes;
}();

std::string unspell(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const Utf8Char next = first_char(rest);
    if (!next.valid || next.code >= kSpelledBytes.size() || kSpelledBytes[next.code] < 0) {
      return std::string(spelling);  // a token that was added as plain text
    }
    bytes += static_cast<char>(kSpelledBytes[next.code]);
    rest.remove_prefix(next.size);
  }
  return bytes;
}

const keys::PreTokenizer& find_pre_tokenizer(const Metadata& metadata) {
  const std::string name = metadata.text(keys::kPre).value_or("");
  check(!name.empty(), "{} is missing, so the pre-tokenizer is unknown; convert the model again",
        keys::kPre);
  std::string known;
  for (const keys::PreTokenizer& pre : keys::kPreTokenizers) {
    if (std::ranges::count(pre.names, name) > 0) {
      return pre;
    }
    known.append(known.empty() ? "" : ", ").append(pre.names[0]);
  }
  fail("the pre-tokenizer '{}' is not supported (supported: {})", name, known);
}

class ByteLevelModel final : public TokenizerModel {
 public:
  explicit ByteLevelModel(const Metadata& metadata)
      : TokenizerModel(metadata, unspell),
        pre_(find_pre_tokenizer(metadata)),
        merges_(metadata, vocabulary(), unspell) {
    pre_.nfc =
        metadata.boolean(keys::kNfc).value_or(metadata.boolean(keys::kGgmlNfc).value_or(pre_.nfc));
    if (metadata.boolean(keys::kSingleDigits).value_or(false)) pre_ = pre_.with_single_digits();
    pre_.whole_pieces = metadata.boolean(keys::kWholePieces).value_or(pre_.whole_pieces);
    for (const std::string_view expression : pre_.patterns) {
      if (expression == keys::kTrailingSpacePattern) {
        // Otherwise a long run of spaces would be tried from each of its places.
        patterns_.emplace_back(R"((?<!\s))" + std::string(expression));
      } else if (!expression.empty()) {
        patterns_.emplace_back(expression);
      }
    }
    for (int byte = 0; byte < 256; ++byte) {
      byte_tokens_[byte] = vocabulary().find(std::string(1, static_cast<char>(byte)));
    }
  }

  bool adds_start() const override { return pre_.add_bos; }
  bool adds_space() const override { return false; }

  std::string normalize(std::string_view piece, bool /*starts*/) const override {
    const size_t valid = pre_.nfc ? valid_prefix(piece) : 0;
    return to_nfc(piece.substr(0, valid)).append(piece.substr(valid));
  }

  void encode(Stretch stretch, std::vector<Token>& tokens) const override {
    std::string_view text = stretch.text;
    Merger merger;
    while (!text.empty()) {
      size_t size = valid_prefix(text);
      if (size == 0) {
        size = 1;
        check(byte_tokens_[static_cast<uint8_t>(text[0])] != kNoToken,
              "the text is not valid UTF-8, and the vocabulary has no token for its byte 0x{:02X}",
              static_cast<uint8_t>(text[0]));
        encode_word(text.substr(0, size), merger, tokens);
      } else if (pre_.nfc) {
        split(to_nfc(text.substr(0, size)), patterns_, merger, tokens);
      } else {
        split(text.substr(0, size), patterns_, merger, tokens);
      }
      text.remove_prefix(size);
    }
  }

 private:
  void split(std::string_view text, std::span<const Pattern> patterns, Merger& merger,
             std::vector<Token>& tokens) const {
    if (patterns.empty()) {
      encode_word(text, merger, tokens);
      return;
    }
    patterns[0].split(
        text, [&](std::string_view piece) { split(piece, patterns.subspan(1), merger, tokens); });
  }

  void encode_word(std::string_view word, Merger& merger, std::vector<Token>& tokens) const {
    if (const Token whole = pre_.whole_pieces ? vocabulary().find(word) : kNoToken;
        whole != kNoToken) {
      tokens.push_back(whole);
      return;
    }
    for (int32_t i = 0; i < std::ssize(word); ++i) {
      // A few vocabularies lack some control bytes. Their models were trained with those dropped.
      if (const Token token = byte_tokens_[static_cast<uint8_t>(word[i])]; token != kNoToken) {
        merger.push({token, i, i + 1});
      }
    }
    merger.merge([&](const Symbol& left, const Symbol& right) { return merges_.find(left, right); },
                 [&](const Symbol& symbol) { tokens.push_back(symbol.token); });
  }

  keys::PreTokenizer pre_;
  std::vector<Pattern> patterns_;
  std::array<Token, 256> byte_tokens_{};
  RankedMerges merges_;
};

}  // namespace

std::unique_ptr<TokenizerModel> byte_level_model(const Metadata& metadata) {
  return std::make_unique<ByteLevelModel>(metadata);
}

}  // namespace packdot
