#pragma once

#include <string>
#include <vector>

#include "io/tokenizer_keys.h"
#include "packdot/metadata.h"
#include "text/unicode.h"

namespace packdot {

namespace keys = tokenizer_keys;

/// Tokens 0 to 255 are the bytes. Then come these, then one token for each merge.
enum : int32_t { kStart = 256, kEnd, kThink, kFirstMerged };

inline Metadata byte_level_metadata(const std::string& pre,
                                    const std::vector<std::string>& merges = {}) {
  std::vector<std::string> tokens(256);
  for (char32_t byte = 0, next = 256; byte < 256; ++byte) {
    const bool hidden = byte <= ' ' || (byte >= 127 && byte <= 160) || byte == 173;
    append_utf8(tokens[byte], hidden ? next++ : byte);
  }
  tokens.insert(tokens.end(), {"<s>", "<|im_end|>", "<think>"});
  for (const std::string& merge : merges) {
    tokens.push_back(replace_all(merge, " ", ""));
  }
  std::vector<int32_t> types(tokens.size(), 1);
  types[kStart] = types[kEnd] = 3;
  types[kThink] = 4;
  Metadata metadata;
  metadata.set(keys::kModel, std::string("gpt2"));
  metadata.set(keys::kPre, pre);
  metadata.set(keys::kTokens, tokens);
  metadata.set(keys::kTypes, types);
  metadata.set(keys::kMerges, merges);
  metadata.set(keys::kBos, uint32_t{kStart});
  metadata.set(keys::kEos, uint32_t{kEnd});
  return metadata;
}

/// Appends tokens of one type to a vocabulary.
inline void add_tokens(Metadata& metadata, const std::vector<std::string>& spellings,
                       keys::TokenType type) {
  std::vector<std::string> tokens = *metadata.texts(keys::kTokens);
  const std::vector<int64_t> known = metadata.integers(keys::kTypes).value();
  std::vector<int32_t> types(known.begin(), known.end());
  tokens.insert(tokens.end(), spellings.begin(), spellings.end());
  types.resize(tokens.size(), static_cast<int32_t>(type));
  metadata.set(keys::kTokens, tokens);
  metadata.set(keys::kTypes, types);
}

/// Each token is the byte of its id.
inline Metadata byte_metadata(int size) {
  Metadata metadata = byte_level_metadata("gpt-2");
  std::vector<std::string> tokens = *metadata.texts(keys::kTokens);
  tokens.resize(size);
  metadata.set(keys::kTokens, tokens);
  for (const std::string_view key : {keys::kTypes, keys::kBos, keys::kEos}) metadata.erase(key);
  return metadata;
}

}  // namespace packdot
