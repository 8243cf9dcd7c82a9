#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "ops/experts_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(RouteOp);
PACKDOT_DEVICE_SUITE(ExpertsOp);

Array table(DType type, int64_t rows, std::vector<double> values) {
  return {type, rows, std::ssize(values) / rows, std::move(values)};
}

/// With the identity as its weights, so that x holds the logits.
Route route_logits(Stage& stage, const Array& logits, int chosen) {
  return {.x = stage.in(logits),
          .weights = stage.in(Array::of(F32, logits.cols, logits.cols, std::equal_to())),
          .experts = stage.out(Array::poison(I32, logits.rows, chosen)),
          .shares = stage.out(Array::poison(F32, logits.rows, chosen))};
}

void expect_routed(Stage& stage, const Route& op, const std::vector<double>& experts,
                   const std::vector<double>& shares) {
  stage.device().run(op);
  EXPECT_EQ(stage.read(op.experts).values, experts);
  const Array found = stage.read(op.shares);
  for (size_t i = 0; i < shares.size(); ++i) EXPECT_NEAR(found.values[i], shares[i], 1e-5) << i;
}

TEST_P(RouteOp, FollowsItsFormulas) {
  Stage stage(device());
  // The softmax is 0.1, 0.4, 0.2 and 0.3, and the sigmoid 1/2, 4/5, 2/3 and 3/4.
  Route op = route_logits(stage, table(F32, 1, {0, std::log(4), std::log(2), std::log(3)}), 2);
  expect_routed(stage, op, {1, 3}, {4.0 / 7, 3.0 / 7});
  op.normalize = false;
  expect_routed(stage, op, {1, 3}, {0.4, 0.3});
  op.scoring = Scoring::Sigmoid;
  op.choice_bias = stage.in(table(F32, 1, {0.5, 0, 0, 0}));
  expect_routed(stage, op, {0, 1}, {0.5, 0.8});
  op.normalize = true;
  op.scale = 2.6F;
  expect_routed(stage, op, {0, 1}, {1, 1.6});
  op.shared = true;
  expect_routed(stage, op, {0, 3}, {2.6, 0.75});
  op.scoring = Scoring::Softmax;
  op.choice_bias = {};
  op.normalize = false;
  expect_routed(stage, op, {1, 3}, {2.6 * 4 / 7, 0.75});
}

TEST_P(RouteOp, TheLowerOfEqualsWinsAndLowLogitsKeepTheirShares) {
  Stage stage(device());
  Route op = route_logits(stage, table(F32, 2, {1, 2, 1, 2, 1, -300, -300, -300, -300, -300}), 3);
  const double top = 1 / (2 + std::exp(-1));
  expect_routed(stage, op, {1, 3, 0, 0, 1, 2}, {top, top, 1 - 2 * top, 1.0 / 3, 1.0 / 3, 1.0 / 3});
  op.scoring = Scoring::Sigmoid;
  op.x = stage.in(Array::of(F32, 2, 5, [](int64_t, int64_t) { return -300; }));
  expect_routed(stage, op, {0, 1, 2, 0, 1, 2}, std::vector(6, 1.0 / 3));
}

TEST_P(RouteOp, ALogitThatIsNotFiniteSpoilsOnlyItsToken) {
  Stage stage(device());
  const Route op = route_logits(stage, table(F32, 3, {0, NAN, 1, 0, 0, 0, INFINITY, 0, 0}), 2);
  device().run(op);
  const Array experts = stage.read(op.experts);
  const Array shares = stage.read(op.shares);
  for (int64_t m = 0; m < 3; ++m) {
    EXPECT_NE(experts.at(m, 0), experts.at(m, 1));
    for (int64_t j = 0; j < 2; ++j) {
      EXPECT_TRUE(experts.at(m, j) >= 0 && experts.at(m, j) < 3);
      EXPECT_EQ(std::isnan(shares.at(m, j)), m != 1);
    }
  }
}

TEST_P(RouteOp, Shapes) {
  const std::vector<RouteCase> cases = {
      {.cols = 2048, .experts = 128, .chosen = 8},
      {.cols = 64, .experts = 257, .chosen = 9, .biases = true, .shared = true},
      {.cols = 1, .experts = 1, .chosen = 1, .norm = false},
      {.cols = 77, .experts = 5, .chosen = 5, .biases = true, .in = F16, .placing = Misaligned},
      {.cols = 48, .experts = 1024, .chosen = 32, .biases = true, .placing = Strided},
      {.cols = 400, .experts = 130, .chosen = 10, .norm = false, .in = BF16}};
  int turn = 0;
  for (RouteCase test : cases) {
    for (const int64_t tokens : {1, 9, 70}) {
      test.tokens = tokens;
      test.scoring = turn % 2 == 0 ? Scoring::Softmax : Scoring::Sigmoid;
      test.normalize = turn++ % 4 < 2;
      expect_route(device(), test);
    }
  }
}

/// Back ends have other kernels for a lone token, and for each length of an expert's run.
TEST_P(ExpertsOp, EveryFormat) {
  int turn = 0;
  for (const WeightKind& kind : weight_kinds()) {
    SCOPED_TRACE(kind.name);
    for (const int64_t tokens : {1, 7, 12, 25, 50, 140}) {
      // Runs that are stored by TMA need whole vectors of outputs.
      const bool odd = tokens < 140 && ++turn % 2 == 0;
      expect_experts(device(), {.route = {.tokens = tokens,
                                          .cols = odd           ? 77
                                                  : tokens == 1 ? 576
                                                                : 160,
                                          .experts = 4},
                                .gate = kind,
                                .width = odd ? 21 : 48,
                                .outputs = odd ? 37 : 48});
    }
  }
}

/// Rows of whole slabs, which Hopper's warps divide: one whole share and a part of another.
TEST_P(ExpertsOp, FewTokensForEachExpert) {
  for (const WeightKind& kind : weight_kinds()) {
    SCOPED_TRACE(kind.name);
    expect_experts(device(), {.route = {.tokens = 7, .cols = 320, .experts = 4},
                              .gate = kind,
                              .width = 64,
                              .outputs = 37});
  }
}

/// Each block has more tiles than its ring holds, and some experts have more than eight pairs.
TEST_P(ExpertsOp, ManyExpertsWithFewTokensEach) {
  expect_experts(
      device(), {.route = {.tokens = 30, .cols = 64, .experts = 40, .chosen = 4},
                 .gate = {.format = Format::Q4_0},
                 .width = 64,
                 .outputs = 5600,
                 .listed = [](int64_t m, int64_t j) { return j == 0 ? m % 2 : (7 * m + j) % 41; }});
}

TEST_P(ExpertsOp, FollowsItsFormula) {
  Stage stage(device());
  const auto load = [&](const std::vector<float>& values, int64_t cols) {
    const PackedMatrix all = quantize(values, std::ssize(values) / cols, cols, Format::F32);
    return device().load({&all, 1}, {.experts = 3});
  };
  // An expert is a gate row, an up row, and a column that makes two outputs.
  const Experts op = {.x = stage.in(table(F32, 1, {1, 2})),
                      .gate_up = load({1, 0, 0, 1, 9, 9, 9, 9, 0, 1, 1, 1}, 2),
                      .down = load({1, 2, 9, 9, -1, 1}, 1),
                      .experts = stage.in(Array::indices({2, 0})),
                      .shares = stage.in(table(F32, 1, {0.25, 0.5})),
                      .y = stage.out(Array::poison(F32, 1, 2)),
                      .residual = stage.in(table(F32, 1, {10, 20}))};
  device().run(op);
  const double first = 1 / (1 + std::exp(-1)) * 2;
  const double last = 2 / (1 + std::exp(-2)) * 3;
  EXPECT_NEAR(stage.read(op.y).at(0, 0), 10 + 0.5 * first - 0.25 * last, 2e-3);
  EXPECT_NEAR(stage.read(op.y).at(0, 1), 20 + 0.5 * 2 * first + 0.25 * last, 2e-3);
}

TEST_P(ExpertsOp, AnyLists) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  const std::vector<std::function<int64_t(int64_t, int64_t)>> lists = {
      [](int64_t, int64_t) { return 5; },  // one expert has every pair, and the others none
      [](int64_t, int64_t) { return -1; },
      [&](int64_t m, int64_t j) {
        return std::array<int64_t, 7>{11, -1, 0, 12, kLargest, 3, -kLargest}[(m + j) % 7];
      },
      [](int64_t m, int64_t j) { return j == 0 ? 0 : 1 + (m * 5 + j) % 11; }};
  for (const auto& listed : lists) {
    for (const int64_t tokens : {1, 2, 15, 300}) {
      expect_experts(device(), {.route = {.tokens = tokens, .experts = 12, .chosen = 3},
                                .gate = {.format = Format::Q4_0},
                                .residual = Residual::Apart,
                                .listed = listed});
    }
  }
}

TEST_P(ExpertsOp, TypesPlacesAndMixedFormats) {
  const auto kind = [](Format format) { return WeightKind{.format = format}; };
  const std::vector<ExpertsCase> cases = {
      {.gate = kind(Format::Q4_K),
       .down = kind(Format::Q6_K),
       .residual = Residual::InPlace,
       .replaces_x = true},
      {.route = {.scoring = Scoring::Sigmoid, .norm = false, .biases = true},
       .gate = kind(Format::Q8_0),
       .replaces_x = true},
      {.route = {.in = BF16, .placing = Misaligned},
       .gate = kind(Format::Q4_0),
       .up = kind(Format::Q5_1),
       .out = F16,
       .residual = Residual::InPlace},
      {.route = {.norm = false, .in = BF16, .placing = Strided},
       .gate = kind(Format::BF16),
       .up = kind(Format::W8A8),
       .down = kind(Format::F32),
       .out = BF16,
       .residual = Residual::Apart},
      {.route = {.experts = 9, .chosen = 3, .shared = true}, .gate = kind(Format::Q4_0)},
      {.route = {.experts = 9, .chosen = 3, .shared = true},
       .gate = kind(Format::Q4_0),
       .shared_apart = true},
      {.gate = kind(Format::F32), .down = kind(Format::Q4_1), .outputs = 301}};
  for (ExpertsCase test : cases) {
    for (const int64_t tokens : {1, 5, 20, 170}) {
      test.route.tokens = tokens;
      expect_experts(device(), test);
    }
  }
}

TEST_P(ExpertsOp, LargeShapes) {
  const WeightKind kind = {.format = Format::Q4_0};
  for (const int64_t tokens : {1, 3}) {
    expect_experts(
        device(),
        {.route = {.tokens = tokens, .cols = 4352}, .gate = kind, .width = 64, .outputs = 40});
    expect_experts(device(),
                   {.route = {.tokens = tokens, .chosen = 8}, .gate = kind, .width = 1312});
  }
  for (const int64_t tokens : {1, 3, 25, 40}) {
    expect_experts(
        device(),
        {.route = {.tokens = tokens, .cols = 32, .experts = 1024, .chosen = 32}, .gate = kind});
  }
  // More pairs than any device takes at once.
  expect_experts(device(),
                 {.route = {.tokens = 1600, .cols = 32, .experts = 32, .chosen = 32},
                  .gate = kind,
                  .outputs = 16,
                  .listed = [](int64_t m, int64_t j) { return j % 8 == 0 ? (m + j) % 32 : -1; }});
}

TEST_P(RouteOp, ScalesOfExperts) {
  Stage stage(device());
  Route op = route_logits(stage, table(F32, 1, {0, std::log(4), std::log(2), std::log(3)}), 2);
  // They change no choice, and come after the shares are normalised.
  op.expert_scales = stage.in(table(F32, 1, {100, 0.7, 100, -7}));
  expect_routed(stage, op, {1, 3}, {0.4, -3});
  op.shared = true;
  expect_routed(stage, op, {1, 3}, {0.7, 0.75});

  for (const int64_t tokens : {1, 70}) {
    expect_route(device(), {.tokens = tokens, .experts = 128, .chosen = 8, .expert_scales = true});
    expect_route(device(), {.tokens = tokens,
                            .experts = 33,
                            .chosen = 5,
                            .scoring = Scoring::Sigmoid,
                            .normalize = false,
                            .biases = true,
                            .shared = true,
                            .placing = Misaligned,
                            .expert_scales = true});
  }
}

TEST_P(ExpertsOp, BiasesAndActivations) {
  const auto kind = [](Format format) { return WeightKind{.format = format}; };
  const std::vector<ExpertsCase> cases = {
      {.route = {.cols = 320}, .gate = kind(Format::MXFP4), .width = 64, .outputs = 48},
      {.route = {.cols = 77, .placing = Misaligned},
       .gate = kind(Format::BF16),
       .width = 21,
       .outputs = 37,
       .residual = Residual::Apart},
      {.route = {.placing = Strided},
       .gate = kind(Format::Q4_0),
       .up = kind(Format::Q8_0),
       .width = 96,
       .residual = Residual::InPlace},
      {.gate = kind(Format::F32), .width = 80, .outputs = 136, .out = BF16},
      {.gate = kind(Format::W8A8), .down = kind(Format::F16), .width = 48}};
  int turn = 0;
  for (ExpertsCase test : cases) {
    // As in EveryFormat. Each of these meets every activation, and each bias without the other.
    for (const int64_t tokens : {1, 7, 12, 25, 50, 140, 2}) {
      test.route.tokens = tokens;
      test.route.experts = tokens == 2 ? 32 : 4;
      test.activation = kActivations[(turn + 2) % 3];
      test.gate_up_bias = turn % 8 != 7 || turn < 8;
      test.down_bias = ++turn % 9 != 0;
      expect_experts(device(), test);
    }
  }
}

/// Rows that are no multiple of the widest tiles, first in one product and then in the other.
TEST_P(ExpertsOp, BiasesAtWidthsOf2880) {
  for (const auto& [cols, width] : {std::pair(2880, 32), {64, 2880}}) {
    for (const int64_t tokens : {1, 5, 20, 70}) {
      expect_experts(device(),
                     {.route = {.tokens = tokens, .cols = cols, .experts = 3, .biases = true},
                      .gate = {.format = Format::MXFP4},
                      .width = width,
                      .outputs = 48,
                      .activation = Activation::Clamped,
                      .gate_up_bias = true,
                      .down_bias = true});
    }
  }
}

TEST_P(ExpertsOp, AnExpertOutsideTheMatricesAddsNoBias) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  const auto listed = [&](int64_t m, int64_t j) {
    return std::array<int64_t, 7>{3, -1, 4, kLargest, -kLargest, 0, 2}[(m + j) % 7];
  };
  for (const int64_t tokens : {1, 4, 30, 150}) {
    expect_experts(device(), {.route = {.tokens = tokens, .experts = 4, .chosen = 3},
                              .gate = {.format = Format::Q4_0},
                              .listed = listed,
                              .activation = Activation::Clamped,
                              .gate_up_bias = true,
                              .down_bias = true});
  }
}

TEST_P(ExpertsOp, ARouteWithScalesAndANormOfItsOwn) {
  const std::vector<ExpertsCase> cases = {
      {.route = {.cols = 256}, .gate = {.format = Format::Q4_K}, .down = {.format = Format::Q8_0}},
      {.route = {.in = BF16, .placing = Misaligned}, .gate = {.format = Format::Q4_0}},
      {.gate = {.format = Format::F16}, .replaces_x = true}};
  for (ExpertsCase test : cases) {
    for (const int64_t tokens : {1, 5, 30, 140}) {
      test.route.tokens = tokens;
      test.route.expert_scales = test.own_norm = true;
      test.activation = Activation::GeluTanh;
      expect_experts(device(), test);
    }
  }
}

}  // namespace
}  // namespace packdot
