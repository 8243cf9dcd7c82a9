#include <numbers>

#include "backends/reference/kernels.h"

namespace packdot::reference {

void normalize(std::span<double> values, const Norm& norm) {
  if (!norm.weight) return;
  const int64_t size = norm.weight.cols;
  for (size_t first = 0; first < values.size(); first += size) {
    const std::span<double> head = values.subspan(first, size);
    const auto row = static_cast<int64_t>(first) / size % norm.weight.rows;
    const double factor = 1 / std::sqrt(dot(head, head) / static_cast<double>(size) + norm.eps);
    for (int64_t j = 0; j < size; ++j) head[j] *= factor * get(norm.weight, row, j);
  }
}

double activate(Activation activation, double gate, double up) {
  constexpr double kLimit = 7;
  if (activation == Activation::Silu) return swiglu(gate, up);
  if (activation == Activation::GeluTanh) {
    const double inner = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate);
    return gate * sigmoid(2 * inner) * up;
  }
  gate = std::min(gate, kLimit);
  return gate * sigmoid(1.702 * gate) * (std::clamp(up, -kLimit, kLimit) + 1);
}

Moments::Moments(std::span<const double> values) {
  const auto count = static_cast<double>(values.size());
  for (const double value : values) mean += value / count;
  for (const double value : values) variance += (value - mean) * (value - mean) / count;
}

void run(const RmsNorm& op, int /*threads*/) {
  for (int64_t m = 0; m < op.x.rows; ++m) {
    std::vector<double> row = get_row(op.x, m);
    normalize(row, op.norm);
    set_row(op.y, m, row);
  }
}

void run(const SwiGlu& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    for (int64_t f = 0; f < op.y.cols; ++f) {
      set(op.y, m, f, activate(op.activation, get(op.x, m, f), get(ups_of(op), m, f)));
    }
  }
}

void run(const SoftCap& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    std::vector<double> row = get_row(op.x, m);
    for (double& x : row) x = std::isinf(x) ? NAN : op.cap * std::tanh(x / op.cap);
    set_row(op.y, m, row);
  }
}

void run(const SigmoidGate& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    for (int64_t n = 0; n < op.y.cols; ++n)
      set(op.y, m, n, get(op.x, m, n) * sigmoid(get(op.gate, m, n)));
  }
}

void run(const WeightedSum& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    for (int64_t n = 0; n < op.y.cols; ++n) {
      set(op.y, m, n, op.a * get(op.x, m, n) + (op.z ? op.b * get(op.z, m, n) : 0));
    }
  }
}

void run(const GatherRows& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    const int64_t row = index_at(op.indices, m);
    const bool known = row >= 0 && row < op.x.rows;
    set_row(op.y, m, known ? get_row(op.x, row) : std::vector<double>(op.y.cols));
  }
}

void run(const GatherCols& op, int /*threads*/) {
  const int64_t each = op.orders ? op.orders.cols : 1;
  for (int64_t row = 0; row < op.y.rows; ++row) {
    const int64_t order = op.orders ? op.orders.row<int32_t>(row / each)[row % each] : 0;
    std::vector<double> values(op.y.cols);
    for (int64_t c = 0; order >= 0 && order < op.columns.rows && c < op.y.cols; ++c) {
      const int64_t col = op.columns.row<int32_t>(order)[c];
      if (col >= 0 && col < op.x.cols) values[c] = get(op.x, row / each, col);
    }
    set_row(op.y, row, values);
  }
}

void run(const Argmax& op, int /*threads*/) {
  for (int64_t m = 0; m < op.x.rows; ++m) {
    int32_t best = 0;
    for (int32_t col = 1; col < op.x.cols; ++col) {
      const double value = get(op.x, m, col);
      const double held = get(op.x, m, best);
      if (value > held || (std::isnan(held) && !std::isnan(value))) best = col;
    }
    for (int32_t col = 0; op.finite && col < op.x.cols; ++col) {
      if (!std::isfinite(get(op.x, m, col))) best = -1;
    }
    op.indices.row<int32_t>(0)[m] = best;
  }
}

}  // namespace packdot::reference
