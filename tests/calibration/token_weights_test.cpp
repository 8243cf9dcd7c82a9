#include "calibration/token_weights.h"

#include <gtest/gtest.h>

namespace packdot::calibration {
namespace {

Floats streams_of_sizes(const Eigen::VectorXf& sizes) {
  return sizes.asDiagonal() * Floats::Ones(sizes.size(), 4);
}

TEST(TokenWeights, SinksCountMoreUpToALimit) {
  const Floats stream = streams_of_sizes(Eigen::VectorXf{{4800, 2, 1, 2, 2, 20, 2}});
  EXPECT_EQ(sink_weights(stream), (Eigen::VectorXf{{24, 1, 1, 1, 1, 10, 1}}));
  const Eigen::VectorXf before_the_norm{{0.01F, 1, 2, 1, 1, 1, 1}};
  EXPECT_TRUE(stream_weights(stream).isApprox(before_the_norm, 0.003F)) << stream_weights(stream);
}

TEST(TokenWeights, StreamsOfZerosCountAsUsual) {
  const Floats stream = streams_of_sizes(Eigen::VectorXf{{0, 0, 5}});
  EXPECT_EQ(sink_weights(stream), Eigen::VectorXf::Ones(3));
  EXPECT_TRUE(stream_weights(stream).isOnes(0.003F));
}

TEST(TokenWeights, FewOrUnequalTokensAreTrustedLess) {
  Eigen::VectorXf sizes = Eigen::VectorXf::Ones(100);
  const float many = damping_for(streams_of_sizes(sizes));
  EXPECT_GT(damping_for(streams_of_sizes(sizes.head(10))), 4 * many);
  sizes.head(10) *= 1000;
  EXPECT_GT(damping_for(streams_of_sizes(sizes)), 4 * many);
}

}  // namespace
}  // namespace packdot::calibration
