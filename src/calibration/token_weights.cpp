#include "calibration/token_weights.h"

#include <algorithm>
#include <cfloat>
#include <vector>

namespace packdot::calibration {
namespace {

/// Beyond this, the sinks would crowd out the other tokens.
constexpr float kMostSinkWeight = 24;

/// Of each token's stream, as a multiple of the median.
Eigen::ArrayXf relative_sizes(const Floats& stream) {
  const Eigen::ArrayXf sizes = stream.rowwise().norm();
  std::vector<float> sorted(sizes.begin(), sizes.end());
  const auto median = sorted.begin() + std::ssize(sorted) / 2;
  std::ranges::nth_element(sorted, median);
  if (*median == 0) return Eigen::ArrayXf::Ones(sizes.size());
  return sizes / *median;
}

}  // namespace

Eigen::VectorXf sink_weights(const Floats& stream) {
  return relative_sizes(stream).max(1).min(kMostSinkWeight);
}

Eigen::VectorXf stream_weights(const Floats& stream) {
  const Eigen::ArrayXf sizes = relative_sizes(stream);
  return sizes.max(1).min(kMostSinkWeight) / (sizes + 1e-3F);
}

float damping_for(const Floats& x) {
  // Tokens of unequal size count as fewer.
  const Eigen::ArrayXd energy = x.rowwise().squaredNorm().cast<double>();
  const double tokens = std::pow(energy.sqrt().sum(), 2) / (energy.sum() + DBL_MIN);
  return 0.15F + static_cast<float>(3 * static_cast<double>(x.cols()) / (tokens + 1));
}

}  // namespace packdot::calibration
