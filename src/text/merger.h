#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "packdot/token.h"

namespace packdot {

/// The bytes [begin, end) of a word, and their token.
struct Symbol {
  Token token;
  int32_t begin;
  int32_t end;
};

/// What two adjacent symbols become. Lower ranks are joined first.
struct Merge {
  float rank;
  Token token;
};

/// Byte-pair merging in O(n log n). It keeps its memory from word to word.
class Merger {
 public:
  void push(const Symbol& symbol) {
    const auto index = static_cast<int32_t>(nodes_.size());
    nodes_.push_back({symbol, index - 1, index + 1});
  }

  /// Joins the pushed symbols, leftmost first on ties, for as long as `find(left, right)` gives a
  /// Merge. Then passes each that remains to `emit`, and forgets them.
  template <class Find, class Emit>
  void merge(Find find, Emit emit) {
    const auto count = static_cast<int32_t>(nodes_.size());
    const auto offer = [&](int32_t left) {
      if (left < 0 || nodes_[left].next == count) {
        return;
      }
      const Symbol& right = nodes_[nodes_[left].next].symbol;
      if (const std::optional<Merge> merge = find(nodes_[left].symbol, right)) {
        enqueue({*merge, left, right.end});
      }
    };
    horizon_ = count > kLongWord ? -INFINITY : INFINITY;
    for (int32_t i = 0; i < count; ++i) {
      offer(i);
    }
    while (!heap_.empty() || !later_.empty()) {
      const Offer best = dequeue();
      Node& left = nodes_[best.left];
      if (left.next == count || nodes_[left.next].symbol.end != best.end) {
        continue;  // one of the two has been joined since
      }
      Node& right = nodes_[left.next];
      left.symbol = {best.merge.token, left.symbol.begin, best.end};
      left.next = right.next;
      right.next = count;
      if (left.next != count) {
        nodes_[left.next].previous = best.left;
      }
      offer(left.previous);
      offer(best.left);
    }
    for (int32_t i = 0; i != count; i = nodes_[i].next) {
      emit(nodes_[i].symbol);
    }
    nodes_.clear();
  }

 private:
  struct Node {
    Symbol symbol;
    int32_t previous;
    int32_t next;
  };
  struct Offer {
    Merge merge;
    int32_t left;
    int32_t end;

    bool operator<(const Offer& other) const {
      return std::tie(merge.rank, left) > std::tie(other.merge.rank, other.left);
    }
  };

  void enqueue(const Offer& offer) {
    if (offer.merge.rank > horizon_) {
      later_[offer.merge.rank].push_back(offer);
      return;
    }
    heap_.push_back(offer);
    std::push_heap(heap_.begin(), heap_.end());
  }

  Offer dequeue() {
    if (heap_.empty()) {
      auto next = later_.extract(later_.begin());
      horizon_ = next.key();
      heap_ = std::move(next.mapped());
      std::make_heap(heap_.begin(), heap_.end());
    }
    std::pop_heap(heap_.begin(), heap_.end());
    const Offer best = heap_.back();
    heap_.pop_back();
    return best;
  }

  /// A heap of all the offers in a longer word would outgrow the cache. Those with a rank past the
  /// horizon then wait in `later_`.
  static constexpr int32_t kLongWord = 1 << 14;

  std::vector<Node> nodes_;
  std::vector<Offer> heap_;
  std::map<float, std::vector<Offer>> later_;
  float horizon_ = 0;
};

}  // namespace packdot
