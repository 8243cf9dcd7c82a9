#include "text/vocabulary.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/check.h"
#include "core/names.h"

namespace packdot {
namespace {

namespace keys = tokenizer_keys;

constexpr size_t kMaxTokenBytes = 4096;

/// Many files name only one of the control tokens with which their model stops.
constexpr std::array<std::string_view, 6> kEndSpellings = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"};

/// These end an answer too, as in llama.cpp, but keep their types. From "<|fim_pad|>" on they are
/// the padding and the separators of fill-in-the-middle.
constexpr auto kOtherEndSpellings = std::to_array<std::string_view>(
    {"</s>", "<eos>", "<end_of_turn>", "<EOT>", "[EOT]", "[EOS]", "<|eot|>",
     "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]",
     "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>"});

/// In the marks around reasoning and tool calls.
constexpr std::array kShownWords = {"think",  "thought",   "reason",  "tool_call",
                                    "[args]", "[call_id]", "arg_key", "arg_value"};

constexpr std::array<std::string_view, 4> kOpeningSpellings = {
    "<|im_start|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"};

bool is_listed(const auto& spellings, std::string_view spelling) {
  return !spelling.empty() && std::ranges::count(spellings, spelling) > 0;
}

std::string byte_of(std::string_view spelling) {
  uint8_t byte = 0;
  check(spelling.size() == 6 && spelling.starts_with("<0x") &&
            std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5],
        "the byte token '{}' is not of the form <0xNN>", spelling);
  return {static_cast<char>(byte)};
}

}  // namespace

Vocabulary::Vocabulary(const Metadata& metadata, Unspell unspell) {
  const std::vector<std::string>* spellings = metadata.texts(keys::kTokens);
  check(spellings != nullptr && !spellings->empty(), "{} is missing", keys::kTokens);
  check(std::ssize(*spellings) <= keys::kMaxTokens, "{} has {} tokens; the limit is {}",
        keys::kTokens, spellings->size(), keys::kMaxTokens);
  bytes_.resize(spellings->size());
  normal_.reserve(spellings->size());
  read_types(metadata, *spellings);
  find_family(*spellings);

  for (Token token = 0; token < size(); ++token) {
    const std::string& spelling = (*spellings)[token];
    check(spelling.size() <= kMaxTokenBytes, "token {} has {} bytes; the limit is {}", token,
          spelling.size(), kMaxTokenBytes);
    if (type(token) == TokenType::Normal) {
      bytes_[token] = unspell(spelling);
      normal_.emplace(bytes_[token], token);
    } else if (type(token) == TokenType::Byte) {
      bytes_[token] = byte_of(spelling);
    } else if (type(token) != TokenType::Unused && !spelling.empty()) {
      bytes_[token] = spelling;
      added_.push_back(token);
    }
  }
  read_end_tokens(metadata);
}

void Vocabulary::read_types(const Metadata& metadata, const std::vector<std::string>& spellings) {
  types_.assign(size(), TokenType::Normal);
  if (const auto types = metadata.integers(keys::kTypes)) {
    check(types->size() == types_.size(), "{} has {} entries for {} tokens", keys::kTypes,
          types->size(), size());
    std::ranges::transform(*types, types_.begin(), [](int64_t type) {
      check(type >= 1 && type <= 6, "{} has the unknown type {}", keys::kTypes, type);
      return static_cast<TokenType>(type);
    });
  }
  // Some converters leave the start and end markers typed as text.
  for (const std::string_view key : {keys::kBos, keys::kEos, keys::kEot}) {
    const auto token = named(metadata, key);
    if (token && type(*token) != TokenType::Byte && spellings[*token].starts_with('<') &&
        spellings[*token].ends_with('>')) {
      types_[*token] = TokenType::Control;
    }
  }
  // Older ones do that to the markers of a turn too, which a user's message could then forge.
  for (Token token = 0; token < size(); ++token) {
    const std::string& spelling = spellings[token];
    if (spelling.starts_with("<|") &&
        (is_listed(kEndSpellings, spelling) || is_listed(kOpeningSpellings, spelling))) {
      types_[token] = TokenType::Control;
    }
  }
}

void Vocabulary::find_family(const std::vector<std::string>& spellings) {
  for (const keys::FamilyTokens& family : keys::kFamilyTokens) {
    const auto found = std::ranges::find(spellings, family.telltale);
    if (found == spellings.end() || types_[found - spellings.begin()] == TokenType::Normal)
      continue;
    family_ = family;
    // llama.cpp's converter types some as user-defined, which a user's message could then forge.
    for (Token token = 0; token < size(); ++token) {
      if (is_listed(family.marks, spellings[token]) || is_listed(family.ends, spellings[token]))
        types_[token] = TokenType::Control;
    }
    return;
  }
}

void Vocabulary::read_end_tokens(const Metadata& metadata) {
  for (const std::string_view key : {keys::kEos, keys::kEot, keys::kEom, keys::kFimEnds[0],
                                     keys::kFimEnds[1], keys::kFimEnds[2]}) {
    if (const auto token = named(metadata, key)) {
      end_tokens_.push_back(*token);
    }
  }
  for (const int64_t id : metadata.integers(keys::kAllEos).value_or(std::vector<int64_t>())) {
    end_tokens_.push_back(checked(id, keys::kAllEos));
  }
  for (const Token token : added_) {
    const std::string& spelling = bytes_[token];
    if (is_listed(kEndSpellings, spelling) || is_listed(kOtherEndSpellings, spelling) ||
        is_listed(family_.ends, spelling)) {
      end_tokens_.push_back(token);
    }
  }
  // Qwen's vocabularies have this one among their ordinary tokens.
  if (const Token token = find("</s>"); token != kNoToken) end_tokens_.push_back(token);
  if (!family_.no_end.empty())
    std::erase_if(end_tokens_, [&](Token token) { return bytes_[token] == family_.no_end; });
  std::ranges::sort(end_tokens_);
  end_tokens_.erase(std::unique(end_tokens_.begin(), end_tokens_.end()), end_tokens_.end());
}

Token Vocabulary::checked(int64_t id, std::string_view key) const {
  check(id >= 0 && id < size(), "{} is {}, outside the vocabulary of {} tokens", key, id, size());
  return static_cast<Token>(id);
}

std::optional<Token> Vocabulary::named(const Metadata& metadata, std::string_view key) const {
  const auto id = metadata.integer(key);
  // Some writers store -1, signed or not, for "none".
  if (!id || *id == -1 || *id == UINT32_MAX) {
    return std::nullopt;
  }
  return checked(*id, key);
}

Token Vocabulary::find(std::string_view bytes) const {
  const auto found = normal_.find(bytes);
  return found == normal_.end() ? kNoToken : found->second;
}

bool Vocabulary::is_hidden(Token token) const {
  if (!is_control(token) || is_listed(family_.marks, bytes_[token])) return false;
  const std::string spelling = lower_case(bytes_[token]);
  return std::ranges::none_of(
      kShownWords, [&](const char* word) { return spelling.find(word) != std::string::npos; });
}

}  // namespace packdot
