// The activations of gated networks, alone and at the end of a product.
#include <gtest/gtest.h>

#include <cmath>

#include "ops/linear_case.h"
#include "ops/row_shapes.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(ActivationOp);

TEST_P(ActivationOp, WithTheUpsBesideTheGatesOrApart) {
  constexpr double kScales[] = {10, 1e-5, 65504, 0, 100};
  Random random(1);
  int turn = 0;
  for (const RowShape& shape : kRowShapes) {
    for (const Activation activation : kActivations) {
      SCOPED_TRACE(fmt::format("{}, activation {}", shape.text(), static_cast<int>(activation)));
      const bool apart = activation == Activation::Silu || ++turn % 4 < 2;
      const auto value = [&](int64_t m, int64_t) {
        return uniform(random, -1, 1) * kScales[m % 5];
      };
      const Array x = Array::of(shape.in, shape.rows, (apart ? 1 : 2) * shape.cols, value);
      const Array up = apart ? Array::of(shape.out, shape.rows, shape.cols, value) : Array{};
      const auto tolerance = [&](int64_t m, int64_t f) {
        return activation_bound(activation, {x.at(m, f)},
                                {apart ? up.at(m, f) : x.at(m, shape.cols + f)});
      };
      const Array y = Array::poison(shape.out, shape.rows, shape.cols);
      expect_matches_reference(device(), [&](Stage& stage) -> std::vector<Op> {
        return {SwiGlu{stage.in(x, shape.placing), stage.out(y, shape.placing, tolerance),
                       activation, stage.in(up, shape.placing)}};
      });
    }
  }
}

TEST_P(ActivationOp, GatesWhoseCubesOverflow) {
  const Array x = {F32, 1, 8, {1e13, -1e13, 1e30, -1e30, 1, 1, 1, 1}};
  for (const Activation activation : kActivations) {
    expect_matches_reference(device(), [&](Stage& stage) -> std::vector<Op> {
      const auto tolerance = [](int64_t, int64_t) { return 14 * kF32Work; };
      return {
          SwiGlu{stage.in(x), stage.out(Array::poison(F32, 1, 4), Packed, tolerance), activation}};
    });
  }
}

/// Their products with `weights` have a deviation near 5, so that both the bend and the limits
/// show.
Array activations_for(const PackedMatrix& weights, DType type, int64_t rows) {
  double energy = 0;
  for (const float weight : dequantize(weights)) energy += weight * weight;
  const double size = 5 * std::sqrt(3 * static_cast<double>(weights.rows) / energy);
  Random random(rows);
  return Array::random(random, type, rows, weights.cols, -size, size);
}

TEST_P(ActivationOp, AfterAProduct) {
  struct Case {
    Format format;
    int64_t m, n, k;
    LinearCase rest;
  };
  const std::vector<Case> cases = {
      {Format::Q4_K, 1, 130, 512, {.norm = true, .bias = true}},
      {Format::Q8_0, 5, 74, 256, {.residual = Residual::InPlace, .gate = true}},
      {Format::MXFP4, 13, 64, 320, {.output = BF16, .bias = true}},
      {Format::Q4_0, 40, 74, 512, {.placing = Misaligned, .residual = Residual::Apart}},
      {Format::W8A8, 70, 96, 200, {.output = F16, .bias = true}},
      {Format::F16, 3, 34, 77, {}},
      {Format::F32, 70, 130, 96, {.bias = true}},
      // So many aligned outputs that Hopper stores them in bulk.
      {Format::Q4_0, 260, 4096, 32, {.output = BF16, .bias = true}}};
  for (const auto& [format, m, n, k, rest] : cases) {
    for (const Activation activation : {Activation::GeluTanh, Activation::Clamped}) {
      LinearCase test = rest;
      test.parts = {WeightKind{.format = format}.random(n, k)};
      test.x = activations_for(test.parts[0], F32, m);
      test.swiglu = true;
      test.activation = activation;
      expect_linear(device(), test);
    }
  }
}

}  // namespace
}  // namespace packdot
