// Singular vectors as the eigenvectors of a Gram matrix. That squares the condition number, which
// doubles can afford when the results are stored as f16.
#include "formats/kv/svd.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace packdot::kv {
namespace {

class Matrix {
 public:
  Matrix(size_t rows, size_t cols) : rows_(rows), cols_(cols), cells_(rows * cols) {}

  size_t rows() const { return rows_; }
  size_t cols() const { return cols_; }
  std::span<double> operator[](size_t row) { return {&cells_[row * cols_], cols_}; }
  std::span<const double> operator[](size_t row) const { return {&cells_[row * cols_], cols_}; }

 private:
  size_t rows_;
  size_t cols_;
  std::vector<double> cells_;
};

// The inner loops all have this form, because it is vectorised and a dot product is not.
void add_scaled(std::span<double> sum, double factor, std::span<const double> term) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
}

double dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// The transpose of `x` times `x`.
Matrix gram_of(const Matrix& x) {
  Matrix gram(x.cols(), x.cols());
  for (size_t row = 0; row < x.rows(); ++row) {
    for (size_t i = 0; i < x.cols(); ++i) add_scaled(gram[i].first(i + 1), x[row][i], x[row]);
  }
  for (size_t i = 0; i < x.cols(); ++i) {
    for (size_t j = 0; j < i; ++j) gram[j][i] = gram[i][j];
  }
  return gram;
}

/// Householder's reduction to three diagonals, then QR steps with Wilkinson's shift.
class Eigensystem {
 public:
  explicit Eigensystem(Matrix gram)
      : size_(gram.rows()), values_(size_), beside_(size_), vectors_(size_, size_) {
    for (size_t i = 0; i < size_; ++i) {
      vectors_[i][i] = 1;
      negligible_ += 1e-14 * gram[i][i];
    }
    reduce(gram);
    diagonalize();
  }

  double value(size_t index) const { return values_[index]; }
  bool is_noise(size_t index) const { return values_[index] <= 100 * negligible_; }
  std::span<const double> vector(size_t index) const { return vectors_[index]; }

 private:
  void reduce(Matrix& a) {
    std::vector<double> scratch(size_);
    for (size_t k = 0; k < size_; ++k) {
      values_[k] = a[k][k];
      const size_t next = k + 1;
      const std::span<double> normal = a[k].subspan(next);
      const double length = std::sqrt(dot(normal, normal));
      if (length <= negligible_) continue;
      beside_[k] = -std::copysign(length, normal[0]);
      normal[0] -= beside_[k];
      // At this length, the reflection is the identity minus the normal's outer product.
      const double scale = 1 / std::sqrt(length * std::abs(normal[0]));
      for (double& element : normal) element *= scale;

      const std::span<double> image = std::span(scratch).first(normal.size());
      std::ranges::fill(image, 0);
      for (size_t i = 0; i < normal.size(); ++i) {
        add_scaled(image, normal[i], a[next + i].subspan(next));
      }
      add_scaled(image, -dot(normal, image) / 2, normal);
      for (size_t i = 0; i < normal.size(); ++i) {
        add_scaled(a[next + i].subspan(next), -normal[i], image);
        add_scaled(a[next + i].subspan(next), -image[i], normal);
      }

      std::ranges::fill(scratch, 0);
      for (size_t i = 0; i < normal.size(); ++i) add_scaled(scratch, normal[i], vectors_[next + i]);
      for (size_t i = 0; i < normal.size(); ++i) {
        add_scaled(vectors_[next + i], -normal[i], scratch);
      }
    }
  }

  void diagonalize() {
    constexpr int kMostSteps = 64;  // two or three are usual
    for (size_t last = size_ - 1; last > 0; --last) {
      for (int step = 0; step < kMostSteps; ++step) {
        size_t first = last;
        while (first > 0 && std::abs(beside_[first - 1]) > negligible_) --first;
        if (first == last) break;
        chase_bulge(first, last);
      }
    }
  }

  void chase_bulge(size_t first, size_t last) {
    const double half_gap = (values_[last - 1] - values_[last]) / 2;
    const double corner = beside_[last - 1] * beside_[last - 1];
    const double root = std::copysign(std::sqrt(half_gap * half_gap + corner), half_gap);
    double kept = values_[first] - values_[last] + corner / (half_gap + root);
    double bulge = beside_[first];
    for (size_t k = first; k < last; ++k) {
      const double length = std::sqrt(kept * kept + bulge * bulge);
      const double cos = length > 0 ? kept / length : 1;
      const double sin = length > 0 ? bulge / length : 0;
      if (k > first) beside_[k - 1] = length;
      const double mixed = sin * (values_[k + 1] - values_[k]) + 2 * cos * beside_[k];
      values_[k] += sin * mixed;
      values_[k + 1] -= sin * mixed;
      kept = beside_[k] = cos * mixed - beside_[k];
      bulge = sin * beside_[k + 1];
      beside_[k + 1] *= cos;
      const std::span<double> upper = vectors_[k];
      const std::span<double> lower = vectors_[k + 1];
      for (size_t i = 0; i < size_; ++i) {
        const double above = upper[i];
        upper[i] = cos * above + sin * lower[i];
        lower[i] = cos * lower[i] - sin * above;
      }
    }
  }

  size_t size_;
  double negligible_ = 0;
  std::vector<double> values_;  ///< the diagonal
  std::vector<double> beside_;  ///< the next diagonal, and then a zero
  Matrix vectors_;              ///< in rows
};

}  // namespace

void leading_directions(std::span<const float> block, size_t cols, std::span<float> vectors) {
  const size_t rows = block.size() / cols;
  // A wide block has the smaller Gram matrix on its other side, which gives left singular vectors.
  const bool wide = rows < cols;
  Matrix tall(std::max(rows, cols), std::min(rows, cols));
  for (size_t row = 0; row < rows; ++row) {
    for (size_t col = 0; col < cols; ++col) {
      (wide ? tall[col][row] : tall[row][col]) = block[row * cols + col];
    }
  }
  const Eigensystem eigen(gram_of(tall));
  std::vector<size_t> order(tall.cols());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return eigen.value(i); });
  order.resize(std::min(order.size(), vectors.size() / cols));

  std::ranges::fill(vectors, 0);
  auto element = vectors.begin();
  for (const size_t index : order) {
    if (wide && eigen.is_noise(index)) break;
    const std::span<const double> vector = eigen.vector(index);
    for (size_t col = 0; col < cols; ++col) {
      *element++ = static_cast<float>(wide ? dot(tall[col], vector) / std::sqrt(eigen.value(index))
                                           : vector[col]);
    }
  }
}

}  // namespace packdot::kv
