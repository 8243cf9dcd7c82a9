// A ragged batch, as kernels take it. Its indices are on the device, and none of them is trusted.
#pragma once

#include <algorithm>
#include <cstdint>

namespace packdot::cuda {

/// With this many keys and queries, the kernels' 32-bit counts cannot overflow.
inline constexpr int64_t kMostCount = int64_t{1} << 30;

struct Sequence {
  int first_token = 0;
  int end_token = 0;
  int first_entry = 0;  ///< in its row of a page table
  int length = 0;
  int first_seen = 0;  ///< the keys that its first token sees, before clamping

  constexpr int keys_seen_by(int token) const {
    // Not std::clamp, whose references can keep a whole tile in local memory.
    const int seen = first_seen + (token - first_token);
    return seen < 0 ? 0 : seen < length ? seen : length;
  }
};

/// The padding rows are sequence `count`, which has no keys.
struct Sequences {
  int count;
  int tokens;
  const int32_t* query_starts;
  const int32_t* lengths;      ///< their running totals, if the pages are ragged
  const int32_t* page_starts;  ///< null unless they are; then all share one row of the table
  const int32_t* offsets;      ///< optional
  int entries;                 ///< in a row of the table
  int page_shift;              ///< log2 of the tokens in a page
  bool causal;
  int window = INT32_MAX;

  /// How many of the first `seen` keys have left the window.
  constexpr int hidden(int seen) const { return std::max(seen - window, 0); }

  constexpr int start_of(int s) const {
    return s == 0 ? 0 : s > count ? tokens : within(query_starts[s], 0, tokens);
  }

  /// Whatever the totals hold, later tokens get later sequences, and none starts after its token.
  constexpr int find(int token) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = (low + high + 1) / 2;
      query_starts[middle] <= token ? low = middle : high = middle - 1;
    }
    return low;
  }

  constexpr Sequence operator[](int s) const {
    Sequence own = {start_of(s), start_of(s + 1)};
    if (s == count) return own;
    int64_t length = lengths[s];
    int64_t pages = entries;
    if (page_starts != nullptr) {
      length = lengths[s + 1] - length;
      own.first_entry = within(page_starts[s], 0, entries);
      pages = within(page_starts[s + 1], own.first_entry, entries) - own.first_entry;
    }
    own.length = within(length, 0, std::min(pages << page_shift, int64_t{kMostCount}));
    const int64_t offset = !causal              ? own.length
                           : offsets != nullptr ? offsets[s]
                                                : own.length - (own.end_token - own.first_token);
    own.first_seen = within(offset + 1, -kMostCount, own.length);
    return own;
  }

 private:
  static constexpr int within(int64_t value, int64_t least, int64_t most) {
    return static_cast<int>(std::min(std::max(value, least), most));
  }
};

}  // namespace packdot::cuda
