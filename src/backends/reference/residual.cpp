#include "backends/reference/kernels.h"

namespace packdot::reference {

void run(const NormAdd& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    std::vector<double> t = get_row(op.x, m);
    if (op.z) {
      std::vector<double> z = get_row(op.z, m);
      normalize(t, op.x_norm);
      normalize(z, op.z_norm);
      add_scaled(t.data(), 1, z.data(), t.size());
    }
    normalize(t, op.norm);
    for (int64_t c = 0; c < op.y.cols; ++c)
      set(op.y, m, c, op.scale * (get(op.residual, m, c) + t[c]));
  }
}

void run(const MixStreams& op, int /*threads*/) {
  const double share = static_cast<double>(op.y.cols) / static_cast<double>(op.x.cols);
  for (int64_t m = 0; m < op.y.rows; ++m) {
    std::vector<double> y(op.y.cols);
    for (int64_t c = 0; c < op.x.cols; ++c)
      y[c % op.y.cols] += share * sigmoid(get(op.gates, m, c)) * get(op.x, m, c);
    set_row(op.y, m, y);
  }
}

void run(const AddToStreams& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    for (int64_t c = 0; c < op.y.cols; ++c) {
      const double gate = op.gates ? sigmoid(get(op.gates, m, c / op.x.cols)) : 1;
      const double residual = op.residual ? get(op.residual, m, c) : 0;
      set(op.y, m, c, residual + op.scale * gate * get(op.x, m, c % op.x.cols));
    }
  }
}

void run(const MatchStreams& op, int /*threads*/) {
  const int64_t size = op.x.cols / op.y.cols;
  for (int64_t m = 0; m < op.y.rows; ++m) {
    for (int64_t s = 0; s < op.y.cols; ++s) {
      const auto stream = [&](const Tensor& all) {
        return get_row(all.slice_cols(s * size, size), m);
      };
      const double a = dot(stream(op.x), stream(op.z)) / std::sqrt(static_cast<double>(size));
      const double root = std::sqrt(std::max<double>(std::abs(a), MatchStreams::kLeast));
      set(op.y, m, s, a == 0 ? 0 : std::copysign(root, a));
    }
  }
}

}  // namespace packdot::reference
