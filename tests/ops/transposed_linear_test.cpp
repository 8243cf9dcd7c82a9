#include <gtest/gtest.h>

#include <cmath>

#include "core/check.h"
#include "ops/linear_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(TransposedLinearOp);

void expect_transposed(const Device& device, const Array& x, const PackedMatrix& weights,
                       DType out = F32, Placing placing = Packed) {
  SCOPED_TRACE(fmt::format("{}, M {} N {} K {}, {} to {}, placing {}",
                           format_info(weights.format).name, x.rows, weights.rows, weights.cols,
                           name_of(x.type), name_of(out), static_cast<int>(placing)));
  const Array bounds = transposed_bounds(x, weights, Precision::of(device));
  const auto build = [&](Stage& stage) -> std::vector<Op> {
    return {TransposedLinear{stage.in(x, placing), stage.device().load(weights),
                             stage.out(Array::poison(out, x.rows, weights.cols), placing,
                                       [&](int64_t m, int64_t k) { return bounds.at(m, k); })}};
  };
  expect_matches_reference(device, build, kNotOnWebGpu);
}

struct Sizes {
  int64_t m, n, k;
  DType in = BF16;
  DType out = BF16;
  Placing placing = Packed;
};

void expect_sizes(const Device& device, const WeightKind& kind, const Sizes& sizes) {
  expect_transposed(device, activations(sizes.in, sizes.m, sizes.n), kind.random(sizes.n, sizes.k),
                    sizes.out, sizes.placing);
}

TEST_P(TransposedLinearOp, EveryFormat) {
  for (const WeightKind& kind : weight_kinds()) {
    SCOPED_TRACE(kind.name);
    expect_sizes(device(), kind, {5, 21, 165, F32, F32});
    // Several groups of every size, and enough rows to go round the kernels' rings.
    expect_sizes(device(), kind, {3, 336, 576, BF16, F32});
  }
}

TEST_P(TransposedLinearOp, ShapesTypesAndPlaces) {
  const Sizes cases[] = {{1, 1, 1, F32, F32},
                         {1, 2, 7, F16, BF16, Misaligned},
                         {17, 131, 77, F32, F16, Misaligned},
                         {33, 24, 130, BF16, F16, Strided},
                         {131, 48, 64, BF16, BF16, Strided},
                         {50, 16, 200, BF16, F32, Misaligned},
                         {270, 144, 32, F16, F16}};
  for (const Format format : {Format::Q4_K, Format::W8A8, Format::BF16, Format::F16, Format::F32}) {
    for (const Sizes& sizes : cases) expect_sizes(device(), {.format = format}, sizes);
  }
}

TEST_P(TransposedLinearOp, ManyRowsAreSplit) {
  for (const Format format : {Format::Q6_K, Format::F16}) {
    expect_sizes(device(), {.format = format}, {2, 1040, 256});
    expect_sizes(device(), {.format = format}, {9, 2611, 45, F32, F16, Misaligned});
  }
}

TEST_P(TransposedLinearOp, TokensTakeSeveralBandsAndWaves) {
  expect_sizes(device(), {.format = Format::Q4_0}, {800, 144, 96});
  expect_sizes(device(), {.format = Format::Q8_0}, {17500, 16, 32});
}

TEST_P(TransposedLinearOp, GradientsOfAnySizeKeepTheirAccuracy) {
  const Array plain = activations(F32, 5, 80);
  const Array x = Array::of(F32, plain.rows, plain.cols, [&](int64_t m, int64_t n) {
    return plain.at(m, n) * std::pow(1e-4, m - 1);
  });
  for (const Format format : {Format::Q4_K, Format::NVFP4, Format::W8A8, Format::F16, Format::F32})
    expect_transposed(device(), x, WeightKind{.format = format}.random(x.cols, 64));
}

TEST_P(TransposedLinearOp, AnEmptyRowDoesNotHideSmallWeights) {
  constexpr int64_t kRows = 20, kCols = 40;
  Random random(1);
  std::vector<float> values(kRows * kCols);
  for (size_t i = kCols; i < values.size(); ++i)
    values[i] = static_cast<float>(uniform(random, -1e-9, 1e-9));
  expect_transposed(device(), activations(F32, 3, kRows),
                    quantize(values, kRows, kCols, Format::F32));
}

}  // namespace
}  // namespace packdot
