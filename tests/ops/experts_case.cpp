#include "ops/experts_case.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/check.h"

namespace packdot {
namespace {

using enum DType;

/// Logits have a deviation near 1, and f32 gets them right to well within this.
constexpr double kLogitError = 0x1p-17;

/// A case's operands. No token's choice is so close that rounding could change it.
struct Routing {
  static constexpr float kEps = 1e-2F;

  explicit Routing(const RouteCase& test) : test(test) {
    Random random(test.tokens + test.cols + test.experts);
    const double size = (test.norm ? 1.5 : 1.0) / std::sqrt(test.cols);
    weights = Array::random(random, F32, test.experts, test.cols, -size, size);
    if (test.norm) norm = Array::random(random, test.in, 1, test.cols, 0.5, 2);
    if (test.biases) bias = Array::random(random, test.in, 1, test.experts);
    if (test.biases && test.scoring == Scoring::Sigmoid) {
      choice_bias = Array::random(random, test.in, 1, test.experts, -0.3, 0.3);
    }
    if (test.expert_scales) expert_scales = Array::random(random, F32, 1, test.experts, 0.2, 1);
    x = {test.in, test.tokens, test.cols};
    while (std::ssize(x.values) < test.tokens * test.cols) {
      const Array row = Array::random(random, test.in, 1, test.cols, -3, 3);
      if (is_clear(normalized(row, 0, norm)))
        x.values.insert(x.values.end(), row.values.begin(), row.values.end());
    }
  }

  std::vector<double> normalized(const Array& rows, int64_t m, const Array& weight) const {
    std::vector<double> row(&rows.values[m * rows.cols], &rows.values[m * rows.cols] + rows.cols);
    double mean = 0;
    for (const double value : row) mean += value * value / static_cast<double>(row.size());
    for (size_t k = 0; test.norm && k < row.size(); ++k)
      row[k] *= weight.values[k] / std::sqrt(mean + kEps);
    return row;
  }

  bool is_clear(const std::vector<double>& row) const {
    std::vector<double> keys(test.experts);
    for (int e = 0; e < test.experts; ++e) {
      for (int64_t k = 0; k < test.cols; ++k) keys[e] += row[k] * weights.at(e, k);
      if (test.biases) keys[e] += bias.values[e];
      if (test.scoring == Scoring::Sigmoid) keys[e] = 1 / (1 + std::exp(-keys[e]));
      if (choice_bias.cols > 0) keys[e] += choice_bias.values[e];
    }
    if (test.shared) keys.pop_back();
    std::ranges::sort(keys, std::greater());
    keys.resize(std::min<size_t>(test.chosen + 1, keys.size()));
    return std::ranges::adjacent_find(
               keys, [](double a, double b) { return a - b < 4 * kLogitError; }) == keys.end();
  }

  Route stage_on(Stage& stage, const Tensor& input) const {
    const auto bound = [](int64_t, int64_t) { return kScale * kLogitError; };
    return {.x = input,
            .weights = stage.in(weights),
            .experts = stage.out(Array::poison(I32, x.rows, test.chosen), test.placing),
            .shares = stage.out(Array::poison(F32, x.rows, test.chosen), test.placing, bound),
            .norm = {stage.in(norm, test.placing), kEps},
            .bias = stage.in(bias, test.placing),
            .scoring = test.scoring,
            .choice_bias = stage.in(choice_bias, test.placing),
            .normalize = test.normalize,
            .scale = kScale,
            .shared = test.shared,
            .expert_scales = stage.in(expert_scales, test.placing)};
  }

  static constexpr float kScale = 1.8F;
  RouteCase test;
  Array x, weights, norm, bias, choice_bias, expert_scales;
};

struct Mixture {
  explicit Mixture(const ExpertsCase& test) : test(test), routing(test.route) {
    const RouteCase& route = test.route;
    for (int e = 0; e < stacked(); ++e) {
      gate_up.push_back(test.gate.random(test.width, route.cols, 3 * e));
      gate_up.push_back(test.up.random(test.width, route.cols, 3 * e + 1));
      down.push_back(test.down.random(test.outputs, test.width, 3 * e + 2));
    }
    Random random(test.width);
    if (test.listed) {
      experts = Array::of(I32, route.tokens, route.chosen, test.listed);
      shares = Array::random(random, F32, route.tokens, route.chosen);
    } else {
      Stage stage(reference_device());
      const Route op = routing.stage_on(stage, stage.in(routing.x));
      reference_device().run(op);
      experts = stage.read(op.experts);
      shares = stage.read(op.shares);
    }
    if (test.residual != Residual::None) {
      residual = test.replaces_x && test.residual == Residual::InPlace
                     ? routing.x
                     : Array::random(random, test.out, route.tokens, test.outputs);
    }
    norm = test.own_norm ? Array::random(random, route.in, 1, route.cols, -2, 2) : routing.norm;
    if (test.gate_up_bias) {
      // Some gates and ups pass the limit of Activation::Clamped.
      gate_up_bias = Array::of(F32, stacked(), 2 * test.width, [&](int64_t e, int64_t n) {
        return uniform(random, -1, 1) * ((e + n) % 5 == 0 ? 12 : 1);
      });
    }
    if (test.down_bias) down_bias = Array::random(random, F32, stacked(), test.outputs, -3, 3);
  }

  int stacked() const { return test.route.experts - (test.shared_apart ? 1 : 0); }

  /// Each product's own errors, and those of the first carried through the second.
  Array bounds(Precision precision) const {
    Array total = Array::of(F32, experts.rows, test.outputs, [&](int64_t m, int64_t n) {
      return residual.cols > 0 ? 0x1p-21 * std::abs(residual.at(m, n)) : 0;
    });
    for (int e = 0; e < stacked(); ++e) {
      std::vector<int64_t> pairs;
      Array x = {F32, 0, test.route.cols};
      for (int64_t pair = 0; pair < std::ssize(experts.values); ++pair) {
        if (experts.values[pair] != e) continue;
        pairs.push_back(pair);
        std::ranges::copy(routing.normalized(routing.x, pair / experts.cols, norm),
                          std::back_inserter(x.values));
      }
      x.rows = std::ssize(pairs);
      const Array own = x.rows > 0 ? expert_bounds(e, x, precision) : Array{};
      for (int64_t i = 0; i < x.rows * total.cols; ++i) {
        const int64_t pair = pairs[i / total.cols];
        total.at(pair / experts.cols, i % total.cols) +=
            (std::abs(shares.values[pair]) + kLogitError) * own.values[i];
      }
    }
    return total;
  }

  Array expert_bounds(int e, const Array& x, Precision precision) const {
    const std::vector<PackedMatrix> parts = {gate_up[2 * e], gate_up[2 * e + 1]};
    const Device& reference = reference_device();
    Stage stage(reference);
    const auto floats = [&](int64_t cols) { return stage.out(Array::poison(F32, x.rows, cols)); };
    const auto bias = [&](const Array& all) {
      return all.cols > 0 ? stage.in(all).slice_rows(e, 1) : Tensor{};
    };
    const Linear first = {
        stage.in(x), reference.load(parts), floats(2 * test.width), {}, bias(gate_up_bias)};
    const Linear second = {
        floats(test.width), reference.load(down[e]), floats(test.outputs), {}, bias(down_bias)};
    reference.record({first, SwiGlu{first.y, second.x, test.activation}, second}).run();
    const Array sums = stage.read(first.y);
    const Array hidden = stage.read(second.x);
    const Array y = stage.read(second.y);

    const Array products = linear_bounds({.x = x, .parts = parts}, precision);
    const auto addition = [&](const Array& biases, int64_t n) {
      return biases.cols > 0 ? 0x1p-22 * std::abs(biases.at(e, n)) : 0;
    };
    Array carried = Array::of(F32, x.rows, test.width, [&](int64_t m, int64_t f) {
      const auto sum = [&](int64_t n) {
        return Bounded{sums.at(m, n), products.at(m, n) + addition(gate_up_bias, n)};
      };
      return activation_bound(test.activation, sum(f), sum(test.width + f));
    });
    if (test.down.format == Format::W8A8) {
      // The slightest change can tip a value over to the next int8.
      for (int64_t m = 0; m < x.rows; ++m) {
        double step = 0;
        for (int64_t f = 0; f < test.width; ++f)
          step = std::max(step, std::abs(hidden.at(m, f)) / 127);
        for (int64_t f = 0; f < test.width; ++f) carried.at(m, f) += kSigmas * step / std::sqrt(6);
      }
    }
    const Array own = linear_bounds({.x = hidden, .parts = {down[e]}}, precision);
    const std::vector<float> weights = dequantize(down[e]);
    const bool rounds = precision.half_operands && test.down.format != Format::F32 &&
                        test.down.format != Format::F16;
    return Array::of(F32, x.rows, test.outputs, [&](int64_t m, int64_t n) {
      double squares = own.at(m, n) * own.at(m, n);
      for (int64_t f = 0; f < test.width; ++f) {
        const double term = weights[n * test.width + f] * carried.at(m, f);
        squares += term * term;
      }
      return std::sqrt(squares) + addition(down_bias, n) +
             (rounds ? 0x1p-8 : 4 * kLogitError) * std::abs(y.at(m, n));
    });
  }

  Experts stage_on(Stage& stage, const Tolerance& bound) const {
    const Placing placing = test.route.placing;
    const LoadOptions options = {.experts = stacked()};
    const bool in_place = test.residual == Residual::InPlace;
    Experts op = {.gate_up = stage.device().load(gate_up, options),
                  .down = stage.device().load(down, options),
                  .y = stage.out(test.replaces_x ? routing.x
                                 : in_place      ? residual
                                            : Array::poison(test.out, experts.rows, test.outputs),
                                 placing, bound)};
    op.x = test.replaces_x ? op.y : stage.in(routing.x, placing);
    op.residual = in_place ? op.y : stage.in(residual, placing);
    if (test.listed) {
      op.experts = stage.in(experts, placing);
      op.shares = stage.in(shares, placing);
      op.norm = {stage.in(norm, placing), Routing::kEps};
    } else {
      const Route& route = op.route.emplace(routing.stage_on(stage, op.x));
      op.experts = route.experts;
      op.shares = route.shares;
      op.norm = test.own_norm ? Norm{stage.in(norm, placing), Routing::kEps} : route.norm;
    }
    op.activation = test.activation;
    op.gate_up_bias = stage.in(gate_up_bias, placing);
    op.down_bias = stage.in(down_bias, placing);
    return op;
  }

  ExpertsCase test;
  Routing routing;
  std::vector<PackedMatrix> gate_up, down;
  Array experts, shares, residual, norm, gate_up_bias, down_bias;
};

std::string summary(const RouteCase& test) {
  return fmt::format("{} tokens of {}, {} of {} experts, scoring {}, normalize {}", test.tokens,
                     test.cols, test.chosen, test.experts, static_cast<int>(test.scoring),
                     test.normalize);
}

}  // namespace

void expect_route(const Device& device, const RouteCase& test) {
  SCOPED_TRACE(summary(test));
  const Routing routing(test);
  expect_matches_reference(device, [&](Stage& stage) -> std::vector<Op> {
    return {routing.stage_on(stage, stage.in(routing.x, test.placing))};
  });
}

void expect_experts(const Device& device, ExpertsCase test) {
  test.route.cols = test.up.fit(test.gate.fit(test.route.cols));
  test.width = test.down.fit(test.width);
  if (test.outputs == 0) test.outputs = test.route.cols;
  SCOPED_TRACE(fmt::format("{}, width {}, {} outputs, activation {}", summary(test.route),
                           test.width, test.outputs, static_cast<int>(test.activation)));
  const Mixture mixture(test);
  const Array bounds = mixture.bounds(Precision::of(device));
  expect_matches_reference(device, [&](Stage& stage) -> std::vector<Op> {
    return {mixture.stage_on(stage, [&](int64_t m, int64_t n) { return bounds.at(m, n); })};
  });
}

}  // namespace packdot
