#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "io/family_tokens.h"
#include "io/tokenizer_keys.h"
#include "packdot/metadata.h"
#include "packdot/token.h"

namespace packdot {

using tokenizer_keys::TokenType;

constexpr Token kNoToken = -1;

/// Gives the bytes that a token's stored spelling stands for.
using Unspell = std::string (*)(std::string_view spelling);

/// The tokens of a model, by id and by their bytes.
class Vocabulary {
 public:
  Vocabulary(const Metadata& metadata, Unspell unspell);
  Vocabulary(const Vocabulary&) = delete;
  Vocabulary& operator=(const Vocabulary&) = delete;

  int size() const { return static_cast<int>(bytes_.size()); }
  const std::string& bytes(Token token) const { return bytes_[token]; }
  TokenType type(Token token) const { return types_[token]; }
  bool is_control(Token token) const {
    return type(token) == TokenType::Control || type(token) == TokenType::Unknown;
  }
  /// Whether an answer leaves it out. The marks around reasoning are shown, whatever their type.
  bool is_hidden(Token token) const;
  const std::vector<Token>& end_tokens() const { return end_tokens_; }
  /// The control and user-defined tokens.
  const std::vector<Token>& added() const { return added_; }

  /// The token that a key such as kBos names.
  std::optional<Token> named(const Metadata& metadata, std::string_view key) const;
  /// The normal token with these bytes, or kNoToken. Merging can therefore form no control token.
  Token find(std::string_view bytes) const;

 private:
  Token checked(int64_t id, std::string_view key) const;
  void read_types(const Metadata& metadata, const std::vector<std::string>& spellings);
  void find_family(const std::vector<std::string>& spellings);
  void read_end_tokens(const Metadata& metadata);

  std::vector<std::string> bytes_;
  std::vector<TokenType> types_;
  std::vector<Token> end_tokens_;
  std::unordered_map<std::string_view, Token> normal_;
  std::vector<Token> added_;
  tokenizer_keys::FamilyTokens family_;
};

}  // namespace packdot
