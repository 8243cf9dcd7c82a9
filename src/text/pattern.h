#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace packdot {

/// A regular expression that cuts text into pieces.
class Pattern {
 public:
  /// The expression must not match empty text.
  explicit Pattern(std::string_view expression);

  /// Whether valid UTF-8 begins with a match.
  bool matches(std::string_view text) const;
  /// Gives each match in valid UTF-8, and each stretch between matches, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& piece) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace packdot
