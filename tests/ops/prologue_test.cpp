// What Linear does to its input for the image models and for rotated weights.
#include <gtest/gtest.h>

#include <cmath>

#include "ops/linear_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(LinearPrologue);

constexpr Format kFormats[] = {Format::BF16, Format::W8A8, Format::Q4_ZP, Format::Q4_K};

TEST_P(LinearPrologue, Modulation) {
  for (const Format format : kFormats) {
    const WeightKind kind = {.format = format};
    for (const int64_t rows : {1, 5, 70}) {
      expect_linear(device(), {.x = activations(rows == 5 ? F16 : F32, rows, kind.fit(301)),
                               .parts = {kind.random(66, 301)},
                               .vectors = rows == 1 ? BF16 : F32,
                               .placing = kPlacings[rows % 3],
                               .swiglu = rows == 70,
                               .modulation = true});
    }
  }
}

TEST_P(LinearPrologue, ModulationOfAConstantRowAndOfOutliers) {
  Array x = activations(F32, 3, 256);
  for (int64_t k = 0; k < x.cols; ++k) x.at(0, k) = 0.5;
  x.at(1, 7) = 1e5;
  x.at(2, 200) = -1e5;
  for (const Format format : kFormats) {
    expect_linear(
        device(),
        {.x = x, .parts = {WeightKind{.format = format}.random(40, 256)}, .modulation = true});
  }
}

TEST_P(LinearPrologue, Rotation) {
  for (const Format format : kFormats) {
    for (const int run : {1, 2, 16, 256}) {
      expect_linear(device(), {.x = activations(F32, run % 11, 512),
                               .parts = {WeightKind{.format = format}.random(33, 512)},
                               .norm = run == 2,
                               .modulation = run == 16,
                               .rotation = run});
    }
  }
}

Array random_signs(int64_t cols) {
  Random random(cols);
  return Array::of(F32, 1, cols, [&](int64_t, int64_t) { return random() % 2 == 0 ? 1 : -1; });
}

TEST_P(LinearPrologue, WideRotationWithSigns) {
  for (const auto& [run, rows] : {std::pair(1, 2), {512, 20}, {1024, 1}}) {
    expect_linear(device(), {.x = activations(F32, rows, 2048),
                             .parts = {WeightKind{.format = Format::Q1_0}.random(33, 2048)},
                             .norm = run == 1024,
                             .rotation = run,
                             .signs = random_signs(2048)});
  }
}

TEST_P(LinearPrologue, AnEmbeddingUndoesItsRotation) {
  // The second is longer than any back end takes at once.
  for (const auto& [run, cols] : {std::pair(2, 96), {1024, 13312}}) {
    const PackedMatrix table = random_matrix(Format::F32, 3, cols, 1);
    expect_matches_reference(device(), [&, run = run](Stage& stage) -> std::vector<Op> {
      return {Embed{stage.device().load(table), stage.in(Array::indices({2, -1, 0})),
                    stage.out(Array::poison(F32, 3, table.cols), Strided,
                              [](int64_t, int64_t) { return 1e-7; }),
                    run, stage.in(random_signs(table.cols))}};
    });
  }
}

TEST_P(LinearPrologue, EveryChoiceOfActivationsOnEveryKindOfZeroPoint) {
  for (const WeightKind& kind : weight_kinds()) {
    if (kind.format != Format::Q4_ZP && kind.format != Format::Q4_ZP_T) continue;
    SCOPED_TRACE(kind.name);
    for (const Activations choice :
         {Activations::Floats, Activations::Int8Groups, Activations::Int8Rows}) {
      SCOPED_TRACE(static_cast<int>(choice));
      for (const auto& [m, k] : {std::pair(1, 1100), {7, 40}, {53, 301}}) {
        expect_linear(device(), {.x = activations(F32, m, k),
                                 .parts = {kind.random(34, k)},
                                 .placing = kPlacings[m % 3],
                                 .swiglu = m == 7,
                                 .activations = choice});
      }
    }
  }
}

TEST_P(LinearPrologue, AProgramSharesOnlyWhatIsAlike) {
  Random random(1);
  Stage stage(device());
  const Tensor x = stage.in(activations(F32, 40, 256));
  const Tensor vectors = stage.in(Array::random(random, F32, 2, 256));
  const Tensor one = vectors.slice_rows(0, 1);
  const Tensor other = vectors.slice_rows(1, 1);
  const auto load = [&](Format format) { return device().load(random_matrix(format, 16, 256, 1)); };
  Linear op = {.x = x, .weights = load(Format::W8A8), .modulation = {one, one}};
  std::vector<Op> ops;
  const auto add_twice = [&] {
    for (int i = 0; i < 2; ++i) {
      op.y = stage.out(Array::poison(F32, op.x.rows, 16));
      ops.emplace_back(op);
    }
  };
  add_twice();
  op.modulation.shift = other, add_twice();
  op.modulation.scale = other, add_twice();
  op.modulation.eps = 1, add_twice();
  op.rotation = 16, add_twice();
  op.weights = load(Format::Q4_ZP), add_twice();
  op.activations = Activations::Int8Groups, add_twice();
  op.modulation = {}, add_twice();
  op.norm = {one}, add_twice();
  op.norm.eps = 1, add_twice();
  op.norm.weight = other, add_twice();
  op.x = x.slice_rows(1, 39), add_twice();

  for (const Op& each : ops) device().run(each);
  const auto singly = stage.snapshot();
  stage.reset();
  device().record(ops).run();
  EXPECT_TRUE(stage.snapshot() == singly);
}

/// The first output of a token whose weights are all 1.
double sum_through(const Device& device, Linear op, const Array& x, Format format) {
  Stage stage(device);
  std::vector<float> ones(x.cols, 1.0F);
  op.weights = stage.device().load(quantize(ones, 1, x.cols, format));
  op.x = stage.in(x);
  op.y = stage.out(Array::poison(F32, 1, 1));
  stage.device().run(op);
  return stage.read(op.y).at(0, 0);
}

TEST_P(LinearPrologue, RoundsByGroupOrByRow) {
  // Beside 127, 0.4 rounds to 0 and 2.5 to 2 or 3. Alone in its group, 0.4 is exact.
  const Array x = Array::of(F32, 1, 32, [](int64_t, int64_t k) {
    return k == 0 ? 127 : k == 1 ? 2.5 : k == 2 || k == 16 ? 0.4 : 0;
  });
  const auto sum = [&](Activations choice) {
    return sum_through(device(), {.activations = choice}, x, Format::Q4_ZP);
  };
  const double weight = sum(Activations::Floats) / 130.3;
  const bool halves = Precision::of(device()).half_operands;
  const double allowed = halves ? 3 * 0.4 * 0x1p-8 : 1e-4;
  EXPECT_NEAR(weight, 1, halves ? 0x1p-7 : 1e-3);
  EXPECT_NEAR(sum(Activations::Int8Groups) / weight, 129.4, allowed);
  EXPECT_NEAR(sum(Activations::Int8Rows) / weight, 130, allowed);
}

TEST(ReferencePrologue, RotationSpreadsAnOutlierEvenly) {
  const Array x = Array::of(F32, 1, 32, [](int64_t, int64_t k) { return k == 16 ? 8 : 0; });
  EXPECT_EQ(sum_through(reference_device(), {.rotation = 16}, x, Format::F32), 16 * 2);
}

}  // namespace
}  // namespace packdot
