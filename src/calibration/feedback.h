// Rounding with error feedback, as in GPTQ: each column's error is made up for by those that are
// still to be rounded.
//
// For weights W that become Q, inputs X, and outputs that lie ΔY from where they should, the loss
// is ‖X (W - Q)ᵀ + ΔY‖². With XᵀX = L Lᵀ (Cholesky), that is ‖(W - Q) L + ΔYᵀ X L⁻ᵀ‖² and a
// constant. Column j of it depends only on the columns of Q from j on, so they are rounded from the
// last.
#pragma once

#include <vector>

#include "calibration/products.h"

namespace packdot::calibration {

class ErrorFeedback {
 public:
  /// Reads the lower triangle of XᵀX. `damping` is the share by which its diagonal grows, which
  /// keeps the rounding from fitting the chance correlations of a short text.
  ErrorFeedback(const Products& products, const ConstFloatsRef& covariance, float damping);

  /// `pull` is ΔYᵀX, or has no rows.
  PackedMatrix round(const PackedMatrix& weights, const Estimate& pull, Format format) const;

 private:
  bool factorize(const ConstFloatsRef& covariance, float damping);
  /// Multiplies by L⁻ᵀ.
  void solve(Floats& rows) const;
  /// ΔYᵀ X L⁻ᵀ for some rows, with each column shrunk by the share of it that is chance.
  Floats trusted_pull(const Estimate& pull, int64_t first, int64_t count) const;
  PackedMatrix round_rows(const PackedMatrix& weights, Floats carried,
                          const PackedMatrix& plain) const;

  const Products& products_;
  /// The column at each place. Those with the largest inputs come last, and so are rounded first.
  std::vector<int> order_;
  Floats factor_;                 ///< L, in that order
  std::vector<Floats> inverses_;  ///< of its diagonal blocks
};

}  // namespace packdot::calibration
