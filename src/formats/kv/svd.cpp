// Singular vectors as the eigenvectors of a Gram matrix. That squares the condition number, which
// doubles can afford when the results are stored as f16, and is far quicker than a full SVD.
#include "formats/kv/svd.h"

#include <Eigen/Eigenvalues>
#include <algorithm>
#include <cmath>

namespace packdot::kv {

void leading_directions(std::span<const float> block, size_t cols, std::span<float> vectors) {
  /// Of the sum of the eigenvalues, a smaller share is only rounding errors.
  constexpr double kNoise = 1e-12;
  using Rows = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const auto width = static_cast<Eigen::Index>(cols);
  Eigen::MatrixXd x =
      Eigen::Map<const Rows>(block.data(), std::ssize(block) / width, width).cast<double>();
  Eigen::Map<Rows> result(vectors.data(), std::ssize(vectors) / width, width);

  // A wide block has the smaller Gram matrix on its other side, which gives left singular vectors.
  const bool wide = x.rows() < width;
  if (wide) x.transposeInPlace();
  const Eigen::MatrixXd gram = x.transpose() * x;
  const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver(gram);

  result.setZero();
  for (Eigen::Index row = 0; row < std::min(result.rows(), gram.rows()); ++row) {
    const Eigen::Index place = gram.rows() - 1 - row;  // the eigenvalues ascend
    const double value = solver.eigenvalues()[place];
    if (wide && value <= kNoise * gram.trace()) break;
    Eigen::VectorXd direction = solver.eigenvectors().col(place);
    if (wide) direction = x * direction / std::sqrt(value);
    result.row(row) = direction.cast<float>();
  }
}

}  // namespace packdot::kv
