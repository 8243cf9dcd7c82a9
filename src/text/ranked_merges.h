#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

#include "packdot/metadata.h"
#include "text/merger.h"
#include "text/vocabulary.h"

namespace packdot {

/// A model's list of the pairs of tokens that join, earliest first.
class RankedMerges {
 public:
  RankedMerges(const Metadata& metadata, const Vocabulary& vocabulary, Unspell unspell);

  std::optional<Merge> find(const Symbol& left, const Symbol& right) const {
    const auto found = merges_.find(key_of(left.token, right.token));
    return found == merges_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  static uint64_t key_of(Token left, Token right) {
    return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
  }

  std::unordered_map<uint64_t, Merge> merges_;
};

}  // namespace packdot
