#include "backends/reference/kernels.h"

namespace packdot::reference {
namespace {

void turn_heads(const QkNormRope& op, const Tensor& heads, const Norm& norm, int64_t m) {
  const int64_t pairs = op.frequencies.cols;
  const bool adjacent = op.pairing == RopePairing::Adjacent;
  std::vector<double> row = get_row(heads, m);
  normalize(row, norm);
  for (int64_t j = 0; j < pairs; ++j) {
    const int32_t position = op.positions.row<int32_t>(j * op.positions.rows / pairs)[m];
    const float angle = static_cast<float>(position) * op.frequencies.row<float>(0)[j];
    const double cos = op.magnitude * std::cos(double{angle});
    const double sin = op.magnitude * std::sin(double{angle});
    for (int64_t head = 0; head < heads.cols; head += 2 * pairs) {
      const int64_t a = head + (adjacent ? 2 * j : j);
      const int64_t b = a + (adjacent ? 1 : pairs);
      set(heads, m, a, row[a] * cos - row[b] * sin);
      set(heads, m, b, row[a] * sin + row[b] * cos);
    }
  }
}

}  // namespace

void run(const QkNormRope& op, int /*threads*/) {
  for (int64_t m = 0; m < op.q.rows; ++m) {
    turn_heads(op, op.q, op.q_norm, m);
    if (op.k) turn_heads(op, op.k, op.k_norm, m);
  }
}

}  // namespace packdot::reference
