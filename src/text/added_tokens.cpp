#include "text/added_tokens.h"

#include <algorithm>

#include "text/pattern.h"
#include "text/unicode.h"

namespace packdot {
namespace {

/// The bytes of the valid character with which `text` begins, or none.
std::string_view first_of(std::string_view text) {
  const Utf8Char first = text.empty() ? Utf8Char() : first_char(text);
  return text.substr(0, first.valid ? first.size : 0);
}

std::string_view last_of(std::string_view text) {
  for (size_t size = 1; size <= std::min<size_t>(text.size(), 4); ++size) {
    const std::string_view last = text.substr(text.size() - size);
    if (first_of(last).size() == size) return last;
  }
  return {};
}

bool is_white_space(std::string_view character) {
  static const Pattern kSpace(R"(\s)");
  return kSpace.matches(character);
}

bool is_in_word(std::string_view character) {
  static const Pattern kWord(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  return kWord.matches(character);
}

}  // namespace

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::ranges::stable_sort(tokens_, {}, &AddedToken::spelling);
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.spelling[0]));
}

const AddedToken* AddedTokens::prefix_of(std::string_view text, size_t control_bytes) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  // The tokens that agree with the text so far are adjacent, and the shortest comes first.
  std::span<const AddedToken> matching = tokens_;
  for (size_t i = 0; i < text.size() && !matching.empty(); ++i) {
    const auto byte_at = [&](const AddedToken& token) {
      return i < token.spelling.size() ? static_cast<uint8_t>(token.spelling[i]) : -1;
    };
    const int byte = static_cast<uint8_t>(text[i]);
    matching = {std::ranges::lower_bound(matching, byte, {}, byte_at),
                std::ranges::upper_bound(matching, byte, {}, byte_at)};
    if (!matching.empty() && matching[0].spelling.size() == i + 1 &&
        (i < control_bytes || !matching[0].control)) {
      longest = matching.data();
    }
  }
  return longest;
}

void AddedTokens::split(std::string_view text, const EncodeOptions& options,
                        std::vector<Token>& tokens,
                        const std::function<void(TextRange)>& between) const {
  std::span<const TextRange> verbatim = options.verbatim;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    while (!verbatim.empty() && verbatim[0].end <= at) verbatim = verbatim.subspan(1);
    const size_t control_end = verbatim.empty() ? text.size() : verbatim[0].begin;
    const AddedToken* added =
        prefix_of(text.substr(at), options.control && control_end > at ? control_end - at : 0);
    if (added == nullptr) {
      ++at;
      continue;
    }
    size_t begin = at;
    at += added->spelling.size();
    if (added->single_word &&
        (is_in_word(last_of(text.substr(0, begin))) || is_in_word(first_of(text.substr(at))))) {
      continue;
    }
    while (added->lstrip && begin > done && is_white_space(last_of(text.substr(0, begin)))) {
      begin -= last_of(text.substr(0, begin)).size();
    }
    if (begin > done) between({done, begin});
    tokens.push_back(added->token);
    // As in tokenizers, the search goes on within the white space that a token takes.
    done = added->rstrip ? std::max(done, at) : at;
    while (added->rstrip && is_white_space(first_of(text.substr(done)))) {
      done += first_of(text.substr(done)).size();
    }
  }
  if (done < text.size()) between({done, text.size()});
}

}  // namespace packdot
