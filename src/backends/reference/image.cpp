#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "ops/op.h"

namespace packdot::reference {
namespace {

/// What the taps of the kernel cover around one pixel of y.
std::vector<double> window(const Convolution& op, int64_t pixel) {
  const ConvolutionShape shape(op);
  std::vector<double> values(op.weights.cols());
  for (int tap = 0; tap < shape.side * shape.side; ++tap) {
    const int64_t source = shape.source(pixel / shape.width + tap / shape.side - shape.side / 2,
                                        pixel % shape.width + tap % shape.side - shape.side / 2);
    for (int64_t c = 0; source >= 0 && c < op.x.cols; ++c) {
      double value = get(op.x, source, c);
      if (op.factors) value = value * get(op.factors, 0, c) + get(op.factors, 1, c);
      values[tap * op.x.cols + c] = op.silu ? swiglu(value, 1) : value;
    }
  }
  return values;
}

}  // namespace

void run(const GroupNormFactors& op, int /*threads*/) {
  const int64_t size = op.x.cols / op.groups;
  for (int64_t first = 0; first < op.x.cols; first += size) {
    std::vector<double> values;
    for (int64_t pixel = 0; pixel < op.x.rows; ++pixel) {
      for (int64_t c = first; c < first + size; ++c) values.push_back(get(op.x, pixel, c));
    }
    const Moments moments(values);
    for (int64_t c = first; c < first + size; ++c) {
      const double factor = get(op.weight, 0, c) / std::sqrt(moments.variance + op.eps);
      set(op.y, 0, c, factor);
      set(op.y, 1, c, get(op.bias, 0, c) - factor * moments.mean);
    }
  }
}

void run(const Convolution& op, int threads) {
  std::vector<std::vector<float>> weights;
  for (int64_t n = 0; n < op.y.cols; ++n) weights.push_back(weight_row(op.weights, n));
  parallel_for(op.y.rows, 16, threads, [&](int64_t first, int64_t end) {
    for (int64_t pixel = first; pixel < end; ++pixel) {
      const std::vector<double> values = window(op, pixel);
      for (int64_t n = 0; n < op.y.cols; ++n) {
        const double bias = op.bias ? get(op.bias, 0, n) : 0;
        const double residual = op.residual ? get(op.residual, pixel, n) : 0;
        set(op.y, pixel, n, dot(values, weights[n]) + bias + residual);
      }
    }
  });
}

void run(const WideAttention& op, int threads) {
  std::vector<std::vector<double>> keys;
  std::vector<std::vector<double>> values;
  for (int64_t key = 0; key < op.k.rows; ++key) {
    keys.push_back(get_row(op.k, key));
    values.push_back(get_row(op.v, key));
  }
  parallel_for(op.q.rows, 1, threads, [&](int64_t m, int64_t /*end*/) {
    const std::vector<double> query = get_row(op.q, m);
    std::vector<double> scores(op.k.rows);
    for (int64_t key = 0; key < op.k.rows; ++key) {
      scores[key] = dot(query, keys[key]) / std::sqrt(op.q.cols);
    }
    const double largest = std::ranges::max(scores);
    double total = 0;
    std::vector<double> weighted(op.q.cols);
    for (int64_t key = 0; key < op.k.rows; ++key) {
      const double share = std::exp(scores[key] - largest);
      total += share;
      add_scaled(weighted.data(), share, values[key].data(), weighted.size());
    }
    for (double& value : weighted) value /= total;
    set_row(op.y, m, weighted);
  });
}

}  // namespace packdot::reference
