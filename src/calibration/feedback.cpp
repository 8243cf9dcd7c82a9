#include "calibration/feedback.h"

#include <Eigen/Cholesky>
#include <algorithm>
#include <cfloat>
#include <numeric>

#include "core/check.h"
#include "formats/codec.h"
#include "formats/group_rounder.h"
#include "packdot/host.h"

namespace packdot::calibration {
namespace {

/// Within this many columns, work goes a row at a time. Between them it is a product.
constexpr int64_t kBlock = 128;
constexpr int64_t kRowsAtOnce = 4096;

/// Sorts the runs of 32 columns, the two halves of each, and the columns of each half. So every
/// group of 16 or 32 stays together, and its scale can be chosen when its turn comes.
std::vector<int> order_by(const Eigen::VectorXf& energy) {
  std::vector<int> order(energy.size());
  std::iota(order.begin(), order.end(), 0);
  const auto run_of = [&](int col, int size) {
    return std::pair(energy.segment(col - col % size, size).sum(), col / size);
  };
  std::ranges::sort(order, {}, [&](int col) {
    return std::tuple(run_of(col, 32), run_of(col, 16), run_of(col, 1));
  });
  return order;
}

/// The loss of the group at some places, of which the last is rounded first.
class PlacedGroup {
 public:
  PlacedGroup(const Floats& factor, std::span<const int> order, int64_t first, int size)
      : first_(first),
        size_(size),
        index_(order[first] / size),
        feedback_(static_cast<size_t>(size) * size) {
    for (int j = 0; j < size; ++j) {
      const float pivot = factor(place(j), place(j));
      columns_.push_back(order[place(j)] % size);
      importance_.push_back(pivot * pivot);
      inverses_.push_back(1 / pivot);
      for (int i = 0; i < j; ++i) feedback_[j * size + i] = factor(place(i), place(j)) / pivot;
    }
  }

  /// `errors` has the row's weights, and is left with their errors. `carried` is what the columns
  /// before have left of each term of the loss.
  void round(Layout layout, float* errors, const float* carried, UnpackedRow& row) const {
    std::array<float, 32> best, moves;
    for (int j = 0; j < size_; ++j) {
      // What would lose nothing, if it could be stored.
      moves[j] = carried[place(j)] * inverses_[j];
      for (int i = 0; i < j; ++i) moves[j] -= feedback_[j * size_ + i] * moves[i];
      best[j] = errors[place(j)] + moves[j];
    }
    round_group(layout, {columns_, importance_, feedback_}, index_, std::span(best).first(size_),
                row);
    for (int j = 0; j < size_; ++j) errors[place(j)] -= best[j];
  }

 private:
  int64_t place(int j) const { return first_ + size_ - 1 - j; }

  int64_t first_;
  int size_;
  int index_;
  std::vector<int> columns_;
  std::vector<float> importance_;
  std::vector<float> inverses_;
  std::vector<float> feedback_;
};

}  // namespace

ErrorFeedback::ErrorFeedback(const Products& products, const ConstFloatsRef& covariance,
                             float damping)
    : products_(products) {
  check(covariance.allFinite(), "its inputs on the calibration text are not finite");
  order_ = order_by(covariance.diagonal());
  // Rounding can leave a matrix of low rank not quite positive.
  while (!factorize(covariance, damping)) damping = 4 * damping + 0.01F;
}

bool ErrorFeedback::factorize(const ConstFloatsRef& covariance, float damping) {
  const int64_t size = covariance.cols();
  // An input that the text seldom raised is trusted less than the others, and from a handful of
  // tokens not even their sizes are known.
  const float doubt = 0.3F + 16 * damping / static_cast<float>(size);
  const float mean = covariance.diagonal().mean();
  const float median = covariance(order_[size / 2], order_[size / 2]);
  const float floor = mean > 0 ? doubt * damping * median + 1e-6F * mean : 1;
  factor_.setZero(size, size);
  parallel_for(size, 64, products_.threads(), [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      for (int64_t j = 0; j <= i; ++j)
        factor_(i, j) = covariance(std::max(order_[i], order_[j]), std::min(order_[i], order_[j]));
      factor_(i, i) += damping * factor_(i, i) + floor;
    }
  });
  inverses_.clear();
  for (int64_t first = 0; first < size; first += kBlock) {
    const int64_t width = std::min(kBlock, size - first), rest = size - first - width;
    Floats panel = factor_.block(first, first, width + rest, width);
    products_.add_exact(panel, factor_.bottomLeftCorner(width + rest, first),
                        factor_.block(first, 0, width, first), -1);
    const Eigen::LLT<Eigen::MatrixXd> corner(panel.topRows(width).cast<double>());
    if (corner.info() != Eigen::Success) return false;
    factor_.block(first, first, width, width) = Eigen::MatrixXd(corner.matrixL()).cast<float>();
    inverses_.emplace_back(
        corner.matrixL().solve(Eigen::MatrixXd::Identity(width, width)).cast<float>());
    auto below = factor_.block(first + width, first, rest, width);
    below.setZero();
    products_.add_exact(below, panel.bottomRows(rest), inverses_.back());
  }
  return true;
}

void ErrorFeedback::solve(Floats& rows) const {
  for (int64_t first = 0; first < rows.cols(); first += kBlock) {
    const Floats& inverse = inverses_[first / kBlock];
    auto own = rows.middleCols(first, inverse.cols());
    Floats panel = own;
    products_.add_exact(panel, rows.leftCols(first), factor_.block(first, 0, inverse.cols(), first),
                        -1);
    own.setZero();
    products_.add_exact(own, panel, inverse);
  }
}

Floats ErrorFeedback::trusted_pull(const Estimate& pull, int64_t first, int64_t count) const {
  if (pull.sum.rows() == 0) return Floats::Zero(count, factor_.cols());
  Floats sum = pull.sum.middleRows(first, count)(Eigen::indexing::all, order_);
  Floats chance = pull.difference.middleRows(first, count)(Eigen::indexing::all, order_);
  solve(sum);
  solve(chance);
  // Most of a stream's error has nothing to do with these inputs, and fitting it would add to it.
  const Eigen::ArrayXf share =
      chance.colwise().squaredNorm().array() / (sum.colwise().squaredNorm().array() + FLT_MIN);
  // Halves of a text also differ in their subjects, so not all of their difference is chance.
  return sum * (1 - share / 2).max(0).matrix().asDiagonal();
}

PackedMatrix ErrorFeedback::round(const PackedMatrix& weights, const Estimate& pull,
                                  Format format) const {
  PackedMatrix plain = quantize(weights, format, {.threads = products_.threads()});
  if (!can_weigh_errors(format) || plain.multiplier != 1) return plain;
  std::vector<PackedMatrix> parts;
  for (int64_t first = 0; first < weights.rows; first += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, weights.rows - first);
    parts.push_back(round_rows(slice_rows(weights, first, count), trusted_pull(pull, first, count),
                               slice_rows(plain, first, count)));
  }
  return stack_rows(parts);
}

PackedMatrix ErrorFeedback::round_rows(const PackedMatrix& weights, Floats carried,
                                       const PackedMatrix& plain) const {
  const RowSource start({plain});
  const Layout layout = start.layout();
  const int64_t size = weights.cols;
  std::vector<UnpackedRow> rows(weights.rows, UnpackedRow(layout, size));
  Floats errors = floats_of(weights)(Eigen::indexing::all, order_);
  for (int64_t row = 0; row < weights.rows; ++row) start.unpack(row, rows[row]);

  for (int64_t first = (size - 1) / kBlock * kBlock; first >= 0; first -= kBlock) {
    const int64_t width = std::min(kBlock, size - first), done = size - first - width;
    products_.add_exact(carried.middleCols(first, width), errors.rightCols(done),
                        factor_.block(first + width, first, done, width).transpose());
    const Floats corner = factor_.block(first, first, width, width);
    std::vector<PlacedGroup> groups;
    for (int64_t at = 0; at < width; at += layout.group)
      groups.emplace_back(factor_, order_, first + at, layout.group);
    parallel_for(weights.rows, 16, products_.threads(), [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        for (int64_t at = width - layout.group; at >= 0; at -= layout.group) {
          groups[at / layout.group].round(layout, errors.row(row).data(), carried.row(row).data(),
                                          rows[row]);
          carried.row(row).segment(first, at).noalias() +=
              errors.row(row).segment(first + at, layout.group) *
              corner.block(at, 0, layout.group, at);
        }
      }
    });
  }
  return build_matrix(without_arrays(plain), products_.threads(), [&](Layout) -> RowMaker {
    return [&](int64_t row, UnpackedRow& out) { out = rows[row]; };
  });
}

}  // namespace packdot::calibration
