#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "models/draft/acceptance.h"
#include "packdot/token.h"

namespace packdot {

/// Prompt lookup: it finds the longest earlier match of a sequence's end, and guesses that the same
/// tokens follow again. Its guess is checked against every token that comes, whether or not a pass
/// has verified it, so learning how good a match of each length is costs no pass.
class NgramDrafter {
 public:
  /// Each call's tokens go on from the last one's.
  void follow(std::span<const Token> tokens);

  bool has_match() const { return length_ > 0; }
  /// Of the draft that has `depth` others before it, as in Acceptance.
  double chance(int64_t depth) const;
  /// Takes the tokens that it has last followed.
  std::vector<Token> drafts(std::span<const Token> tokens, int64_t count) const;

 private:
  static size_t class_of(int64_t length);
  /// Of the pair of tokens before `end`.
  int32_t& latest_of(std::span<const Token> tokens, int64_t end);
  void find_longer_match(std::span<const Token> tokens);

  /// Hash chains of the positions that follow a pair of tokens, from the latest back to 0.
  std::vector<int32_t> latest_;
  std::vector<int32_t> earlier_;
  int64_t length_ = 0;
  int64_t next_ = 0;  ///< where the guess lies
  /// For matches of 2, 3 and 4 tokens, and then of up to 6, 10, 18 and more.
  std::array<Acceptance, 7> classes_ = {Acceptance(0.2), Acceptance(0.3), Acceptance(0.45),
                                        Acceptance(0.6), Acceptance(0.7), Acceptance(0.82),
                                        Acceptance(0.9)};
};

}  // namespace packdot
