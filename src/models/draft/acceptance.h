#pragma once

namespace packdot {

/// The chance that a draft is accepted, given that those before it were. Old evidence fades, so a
/// source that has been given up is tried again.
class Acceptance {
 public:
  explicit constexpr Acceptance(double prior) : prior_(prior) {}

  double chance() const { return (accepted_ + kPriorWeight * prior_) / (seen_ + kPriorWeight); }

  void observe(bool accepted) {
    accepted_ = kKeptByAnObservation * accepted_ + (accepted ? 1 : 0);
    seen_ = kKeptByAnObservation * seen_ + 1;
  }
  /// For a token of which it has learnt nothing.
  void fade() { accepted_ *= kKeptByAToken, seen_ *= kKeptByAToken; }

 private:
  static constexpr double kPriorWeight = 4;
  static constexpr double kKeptByAnObservation = 0.97;
  static constexpr double kKeptByAToken = 0.995;

  double prior_;
  double accepted_ = 0;
  double seen_ = 0;
};

}  // namespace packdot
