// The ops for a residual of S streams (hyper-connections), which lie side by side in a token's row.
// The rules of ops.h hold for them, and σ is the logistic function.
#pragma once

#include "packdot/tensor.h"

namespace packdot {

/// y[m] is the mean over the streams of σ(gates[m]) · x[m].
struct MixStreams {
  Tensor x;      ///< [M, S · D]
  Tensor gates;  ///< shaped like x
  Tensor y;      ///< [M, D]
};

/// Stream s of y[m] is that of residual[m], plus scale · σ(gates[m, s]) · x[m].
struct AddToStreams {
  Tensor x;         ///< [M, D]
  Tensor gates;     ///< [M, S]; if absent, σ is 1
  Tensor residual;  ///< [M, S · D], optional
  Tensor y;         ///< [M, S · D]; may be the residual itself
  float scale = 1.0F;
};

/// With a = (stream s of x[m]) · (that of z[m]) / √D, y[m, s] = sign(a) · √max(|a|, 10⁻⁶).
struct MatchStreams {
  static constexpr float kLeast = 1e-6F;

  Tensor x;  ///< [M, S · D]
  Tensor z;  ///< shaped like x
  Tensor y;  ///< [M, S]
};

}  // namespace packdot
