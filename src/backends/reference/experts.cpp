#include <limits>

#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "ops/op.h"

namespace packdot::reference {
namespace {

/// Multiplies by `count` rows of a matrix, which lie in one segment.
std::vector<double> product(const Matrix& matrix, int64_t first, int64_t count,
                            const std::vector<double>& input) {
  const std::vector<double> seen = as_input_of(matrix, first, input);
  std::vector<double> sums(count);
  for (int64_t n = 0; n < count; ++n) sums[n] = dot(seen, weight_row(matrix, first + n));
  return sums;
}

std::vector<double> feed_forward(const Experts& op, int64_t expert, const std::vector<double>& x) {
  const int64_t width = op.down.cols();
  const bool uniform = op.gate_up.uniform();
  const int64_t gate = expert * width * (uniform ? 2 : 1);
  const int64_t up = gate + (uniform ? width : op.gate_up.rows() / 2);
  std::vector<double> hidden = product(op.gate_up, gate, width, x);
  const std::vector<double> ups = product(op.gate_up, up, width, x);
  const auto bias = [&](const Tensor& all, int64_t n) { return all ? get(all, expert, n) : 0; };
  for (int64_t f = 0; f < width; ++f) {
    hidden[f] = activate(op.activation, hidden[f] + bias(op.gate_up_bias, f),
                         ups[f] + bias(op.gate_up_bias, width + f));
  }
  std::vector<double> y = product(op.down, expert * op.y.cols, op.y.cols, hidden);
  for (int64_t n = 0; n < op.y.cols; ++n) y[n] += bias(op.down_bias, n);
  return y;
}

/// The logarithm of each expert's s, which keeps the shares of very low logits apart.
std::vector<double> log_scores(std::vector<double> logits, Scoring scoring) {
  const double most = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - most);
  for (double& logit : logits) {
    logit = scoring == Scoring::Softmax
                ? logit - most - std::log(total)
                : std::min(logit, 0.0) - std::log1p(std::exp(-std::abs(logit)));
  }
  return logits;
}

void route_token(const Route& op, int64_t m) {
  std::vector<double> x = get_row(op.x, m);
  normalize(x, op.norm);
  std::vector<double> logits(op.weights.rows);
  for (int64_t e = 0; e < op.weights.rows; ++e) {
    logits[e] = dot(x, get_row(op.weights, e)) + (op.bias ? get(op.bias, 0, e) : 0);
  }
  const std::vector<double> scores =
      log_scores({logits.begin(), logits.begin() + routed_experts(op)}, op.scoring);
  const auto rank = [&](int e) {
    const double bias = op.choice_bias ? get(op.choice_bias, 0, e) : 0;
    const double value = op.scoring == Scoring::Softmax ? logits[e] : std::exp(scores[e]) + bias;
    return std::isnan(value) ? -std::numeric_limits<double>::infinity() : value;
  };
  std::vector<int> chosen(scores.size());
  std::iota(chosen.begin(), chosen.end(), 0);
  std::ranges::stable_sort(chosen, std::greater(), rank);
  chosen.resize(chosen_experts(op));

  const bool finite = std::ranges::all_of(logits, [](double l) { return std::isfinite(l); });
  const auto list = [&](int64_t j, int64_t expert, double share) {
    op.experts.row<int32_t>(m)[j] = static_cast<int32_t>(expert);
    set(op.shares, m, j, finite ? share : std::numeric_limits<double>::quiet_NaN());
  };
  for (int64_t j = 0; j < std::ssize(chosen); ++j) {
    const double own = scores[chosen[j]];
    double ratios = 0;
    for (const int other : chosen) ratios += std::exp(scores[other] - own);
    const double scale = op.scale * (op.expert_scales ? get(op.expert_scales, 0, chosen[j]) : 1);
    list(j, chosen[j], scale * (op.normalize ? 1 / ratios : std::exp(own)));
  }
  if (op.shared) list(chosen_experts(op), routed_experts(op), sigmoid(logits.back()));
}

}  // namespace

void run(const Route& op, int threads) {
  parallel_for(op.x.rows, 16, threads, [&](int64_t m, int64_t end) {
    for (; m < end; ++m) route_token(op, m);
  });
}

void run(const HeadLinear& op, int threads) {
  parallel_for(op.x.rows, 1, threads, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      const int64_t first = i % op.weights.experts() * op.y.cols;
      set_row(op.y, i, product(op.weights, first, op.y.cols, get_row(op.x, i)));
    }
  });
}

void run(const Experts& op, int threads) {
  parallel_for(op.x.rows, 1, threads, [&](int64_t m, int64_t end) {
    for (; m < end; ++m) {
      std::vector<double> x = get_row(op.x, m);
      normalize(x, op.norm);
      std::vector<double> y =
          op.residual ? get_row(op.residual, m) : std::vector<double>(op.y.cols);
      for (int64_t j = 0; j < op.experts.cols; ++j) {
        const int32_t expert = op.experts.row<int32_t>(m)[j];
        if (expert < 0 || expert >= op.down.experts()) continue;
        add_scaled(y.data(), get(op.shares, m, j), feed_forward(op, expert, x).data(), y.size());
      }
      set_row(op.y, m, y);
    }
  });
}

}  // namespace packdot::reference
