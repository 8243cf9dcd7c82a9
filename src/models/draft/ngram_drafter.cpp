#include "models/draft/ngram_drafter.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace packdot {
namespace {

constexpr int64_t kShortestMatch = 2;
/// A match this long is followed for as long as it holds.
constexpr int64_t kSureMatch = 32;
constexpr int kMostMatchesTried = 32;
constexpr size_t kLeastChains = 4096;

}  // namespace

size_t NgramDrafter::class_of(int64_t length) {
  const size_t doublings = std::bit_width(static_cast<uint64_t>(length - 3));
  return length <= 4 ? length - kShortestMatch
                     : std::min(doublings + 1, std::tuple_size_v<decltype(classes_)> - 1);
}

int32_t& NgramDrafter::latest_of(std::span<const Token> tokens, int64_t end) {
  const uint64_t pair = uint64_t{static_cast<uint32_t>(tokens[end - 2])} << 32 |
                        static_cast<uint32_t>(tokens[end - 1]);
  return latest_[(pair * 0x9E3779B97F4A7C15 >> 32) & (latest_.size() - 1)];
}

void NgramDrafter::find_longer_match(std::span<const Token> tokens) {
  const auto own = tokens.last(std::min<size_t>(kSureMatch, tokens.size()));
  int64_t end = latest_of(tokens, std::ssize(tokens));
  for (int tried = 0; tried < kMostMatchesTried && end > 0 && length_ < kSureMatch; ++tried) {
    const auto other = tokens.first(end);
    const int64_t length =
        std::mismatch(own.rbegin(), own.rend(), other.rbegin(), other.rend()).first - own.rbegin();
    if (length >= kShortestMatch && length > length_) length_ = length, next_ = end;
    end = earlier_[end];
  }
}

void NgramDrafter::follow(std::span<const Token> tokens) {
  // Of the prompt, only the end needs a match.
  const bool is_prompt = latest_.empty();
  if (is_prompt) latest_.resize(std::bit_ceil(std::max(tokens.size(), kLeastChains)));
  for (int64_t position = std::ssize(earlier_); position < std::ssize(tokens); ++position) {
    earlier_.push_back(position < kShortestMatch ? 0
                                                 : std::exchange(latest_of(tokens, position),
                                                                 static_cast<int32_t>(position)));
    if (has_match()) {
      const bool held = tokens[next_++] == tokens[position];
      classes_[class_of(length_)].observe(held);
      length_ = held ? length_ + 1 : 0;
    }
    if (position >= kShortestMatch && (!is_prompt || position + 1 == std::ssize(tokens)))
      find_longer_match(tokens.first(position + 1));
  }
}

double NgramDrafter::chance(int64_t depth) const {
  return has_match() ? classes_[class_of(length_ + depth)].chance() : 0;
}

std::vector<Token> NgramDrafter::drafts(std::span<const Token> tokens, int64_t count) const {
  // What runs past the end repeats itself.
  const auto period = tokens.subspan(next_);
  std::vector<Token> drafts(count);
  for (size_t i = 0; i < drafts.size(); ++i) drafts[i] = period[i % period.size()];
  return drafts;
}

}  // namespace packdot
