#include "engine/prefix_cache.h"

namespace packdot {

int64_t common_length(std::span<const Token> a, std::span<const Token> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

PrefixCache::Match PrefixCache::find(std::span<const Token> tokens, int adapter) {
  Entries& entries = by_adapter_[adapter];
  Match match = {std::make_unique<SequenceCache>(groups_, adapter)};
  Entry* best = nullptr;
  const auto search = [&](auto entry, auto end) {
    for (; entry != end; ++entry) {
      const int64_t common = common_length(tokens, entry->first);
      match.common = std::max(match.common, common);
      if (common - common % groups_.fork_step() <= match.cache->tokens()) return;
      auto fork = std::make_unique<SequenceCache>(*entry->second.cache, common);
      if (fork->tokens() <= match.cache->tokens()) continue;
      match.cache = std::move(fork);
      best = &entry->second;
    }
  };
  const auto next = entries.lower_bound(tokens);
  search(next, entries.end());
  search(std::make_reverse_iterator(next), entries.rend());
  if (best != nullptr) best->last_use = ++clock_;
  return match;
}

void PrefixCache::add(std::span<const Token> tokens, const SequenceCache& cache) {
  if (!keeps_any()) return;
  auto fork = std::make_unique<SequenceCache>(cache, std::ssize(tokens));
  if (fork->tokens() == 0) return;
  fork->retire();
  tokens = tokens.first(fork->tokens());
  Entries& entries = by_adapter_[cache.adapter()];
  const auto next = entries.lower_bound(tokens);
  if (groups_.forks_anywhere()) {
    // Then an entry serves for all of its prefixes, and no other needs to.
    if (next != entries.end() && common_length(tokens, next->first) == std::ssize(tokens)) {
      next->second.last_use = ++clock_;
      return;
    }
    if (next != entries.begin()) {
      const auto before = std::prev(next);
      if (common_length(tokens, before->first) == std::ssize(before->first)) entries.erase(before);
    }
  }
  entries.insert_or_assign(next, {tokens.begin(), tokens.end()}, Entry{std::move(fork), ++clock_});
  size_t count = 0;
  for (const auto& [adapter, own] : by_adapter_) count += own.size();
  if (count > most_entries_) evict();
}

bool PrefixCache::evict() {
  Entries* holder = nullptr;
  Entries::iterator oldest;
  for (auto& [adapter, entries] : by_adapter_) {
    for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
      if (holder != nullptr && entry->second.last_use >= oldest->second.last_use) continue;
      holder = &entries;
      oldest = entry;
    }
  }
  if (holder != nullptr) holder->erase(oldest);
  return holder != nullptr;
}

}  // namespace packdot
