#include "calibration/predictions.h"

#include "packdot/host.h"

namespace packdot::calibration {

Predictions::Predictions(const Subject& subject, int64_t skipped, const Stream& exact,
                         const PackedMatrix& head)
    : subject_(subject),
      skipped_(skipped),
      expected_(log_probabilities(exact, head)),
      likelihood_(expected_.array().exp()) {}

double Predictions::divergence(const Stream& stream, const PackedMatrix& head) const {
  return (likelihood_.array() * (expected_ - log_probabilities(stream, head)).array())
      .rowwise()
      .sum()
      .cast<double>()
      .mean();
}

Floats Predictions::log_probabilities(const Stream& stream, const PackedMatrix& head) const {
  std::vector<int64_t> scored;
  for (int64_t token = 0; token < stream.residual.rows(); ++token) {
    if (token % subject_.chunk_length >= skipped_) scored.push_back(token);
  }
  Floats logits = subject_.logits(stream.residual(scored, Eigen::indexing::all), head);
  parallel_for(logits.rows(), 8, subject_.products.threads(), [&](int64_t first, int64_t end) {
    for (auto row : logits.middleRows(first, end - first).rowwise()) {
      row.array() -= row.maxCoeff();
      row.array() -= std::log(row.array().exp().sum());
    }
  });
  return logits;
}

}  // namespace packdot::calibration
