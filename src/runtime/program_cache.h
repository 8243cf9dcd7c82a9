#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "runtime/relay.h"

namespace packdot {

/// The most recently used programs of a model.
template <class Key>
class ProgramCache {
 public:
  explicit ProgramCache(const Device& device, size_t capacity = 32)
      : relay_(device), capacity_(capacity) {}

  Relay& relay() { return relay_; }

  /// Makes the workspaces large enough. If one has to grow, every program is forgotten.
  void reserve(std::span<const Leg> legs) {
    relay_.reserve(legs, [&] { entries_.clear(); });
  }

  /// The program for `key`, recorded if need be from the ops or the legs that `make()` returns. It
  /// lasts until the next call.
  template <class Make>
  const Program& get(const Key& key, Make make) {
    auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found == entries_.end()) {
      std::vector<Leg> legs = legs_of(make());
      reserve(legs);
      if (entries_.size() == capacity_) entries_.pop_back();
      found = entries_.insert(entries_.end(), {key, relay_.record(std::move(legs))});
    }
    std::rotate(entries_.begin(), found, found + 1);
    return entries_.front().program;
  }

 private:
  struct Entry {
    Key key;
    Program program;
  };

  static std::vector<Leg> legs_of(std::vector<Leg> legs) { return legs; }
  static std::vector<Leg> legs_of(std::vector<Op> ops) {
    std::vector<Leg> legs(1);
    legs.front().ops = std::move(ops);
    return legs;
  }

  Relay relay_;
  size_t capacity_;
  std::vector<Entry> entries_;  ///< the latest first
};

}  // namespace packdot
