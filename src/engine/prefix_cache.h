#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "models/cache_groups.h"

namespace packdot {

/// Forks of sequences that have run, which share their pages with later prompts that begin alike.
/// Tokens are compared, never hashed, so no prompt can get another's pages. Each adapter has
/// entries of its own.
class PrefixCache {
 public:
  struct Match {
    std::unique_ptr<SequenceCache> cache;  ///< may be empty
    /// How many of the tokens some entry has. A window or a recurrent layer can make it more than
    /// `cache` holds.
    int64_t common = 0;
  };

  PrefixCache(const CacheGroups& groups, size_t most_entries)
      : groups_(groups), most_entries_(most_entries) {}

  bool keeps_any() const { return most_entries_ > 0; }
  /// The longest fork that begins `tokens`.
  Match find(std::span<const Token> tokens, int adapter = 0);
  /// Keeps what a fork can of `cache`, which holds at least `tokens`.
  void add(std::span<const Token> tokens, const SequenceCache& cache);
  /// Gives up the entry that was used longest ago. False if there is none.
  bool evict();

 private:
  struct InOrder {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    bool operator()(std::span<const Token> a, std::span<const Token> b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };
  struct Entry {
    std::unique_ptr<SequenceCache> cache;
    uint64_t last_use;
  };
  /// In this order, what an entry has in common with a prompt falls with its distance from it.
  using Entries = std::map<std::vector<Token>, Entry, InOrder>;

  const CacheGroups& groups_;
  size_t most_entries_;
  std::map<int, Entries> by_adapter_;
  uint64_t clock_ = 0;
};

int64_t common_length(std::span<const Token> a, std::span<const Token> b);

}  // namespace packdot
