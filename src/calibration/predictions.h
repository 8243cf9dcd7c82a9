#pragma once

#include "calibration/subject.h"

namespace packdot::calibration {

/// What a model predicts from the end of a stream, to measure other streams against.
class Predictions {
 public:
  /// The first `skipped` tokens of each chunk do not count.
  Predictions(const Subject& subject, int64_t skipped, const Stream& exact,
              const PackedMatrix& head);

  /// The mean KL divergence of another stream's predictions from these.
  double divergence(const Stream& stream, const PackedMatrix& head) const;

 private:
  Floats log_probabilities(const Stream& stream, const PackedMatrix& head) const;

  const Subject& subject_;
  int64_t skipped_;
  Floats expected_;
  Floats likelihood_;
};

/// The rounding of activations makes any two streams drift apart. This start shows how far.
inline Stream jostled(const Stream& start) { return {start.residual * 1.001F}; }

/// What is left of a divergence without that drift, for a stream that parted from the exact one
/// with this `share` of the model still to run.
inline double beyond_drift(double measured, double drift, double share) {
  return std::max(measured - drift * share, measured / 4);
}

}  // namespace packdot::calibration
