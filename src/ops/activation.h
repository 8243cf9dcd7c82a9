#pragma once

#include <limits>

#include "packdot/ops.h"

namespace packdot {

/// Every Activation is g · σ(g · (linear + cubic · g²)) · (u + shift), once g is cut to at most
/// `limit` and u to within ±limit. So one piece of code serves them all.
struct ActivationTerms {
  constexpr explicit ActivationTerms(Activation activation) {
    if (activation == Activation::GeluTanh) linear = 1.5957691216F, cubic = 0.0713548163F;
    if (activation == Activation::Clamped) linear = 1.702F, limit = 7, shift = 1;
  }

  float linear = 1;
  float cubic = 0;
  float limit = std::numeric_limits<float>::infinity();
  float shift = 0;
};

}  // namespace packdot
