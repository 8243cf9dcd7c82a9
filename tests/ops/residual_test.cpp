// The ops that read and write a residual: after a norm, and as several streams.
#include <gtest/gtest.h>

#include <cmath>

#include "ops/row_shapes.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using Ops = std::vector<Op>;

PACKDOT_DEVICE_SUITE(ResidualOp);

TEST_P(ResidualOp, NormAdd) {
  constexpr double kScales[] = {1, 1e-5, 1e4, 0, 0.1};
  Random random(1);
  for (const RowShape& shape : kRowShapes) {
    for (const bool pair : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, with z {}", shape.text(), pair));
      const auto rows = [&](DType type, int turn) {
        return Array::of(type, shape.rows, shape.cols, [&](int64_t m, int64_t) {
          return uniform(random, -1, 1) * kScales[(m + turn) % 5];
        });
      };
      const auto weight = [&](DType type) {
        return Array::random(random, type, 1, shape.cols, 0.5, 1);
      };
      const Array x = rows(shape.in, 0), norm = weight(shape.out);
      const Array z = pair ? rows(shape.out, 4) : Array{};
      const Array x_norm = pair ? weight(F32) : Array{}, z_norm = pair ? weight(shape.in) : Array{};
      const Array residual = Array::random(random, shape.out, shape.rows, shape.cols);
      // Each norm's results stay below 4, and its eps keeps the last from magnifying an error.
      const auto tolerance = [&](int64_t, int64_t) { return (pair ? 12 : 4) * kF32Work; };
      const auto build = [&](Stage& stage) -> Ops {
        const auto in = [&](const Array& array) { return stage.in(array, shape.placing); };
        const NormAdd apart = {
            in(x),
            {in(norm), pair ? 1 : 1e-6F},
            in(residual),
            stage.out(Array::poison(shape.in, x.rows, x.cols), shape.placing, tolerance),
            1,
            in(z),
            {in(x_norm), 1e-2F},
            {in(z_norm), 1e-3F}};
        NormAdd in_place = apart;
        in_place.y = in_place.residual = stage.out(residual, shape.placing, tolerance);
        in_place.scale = -0.7F;
        return {apart, in_place};
      };
      expect_matches_reference(device(), build,
                               {shape.cols > 8192 ? "cuda takes rows of up to 8192" : ""});
    }
  }
}

/// Calls `check_case` with a shape for each stream, their number, and a source of operands.
void for_streams(const std::function<void(const RowShape&, int64_t, Random&)>& check_case) {
  Random random(2);
  int turn = 0;
  for (RowShape shape : kRowShapes) {
    const int64_t streams = std::array{4, 3, 1}[turn++ % 3];
    shape.rows = std::min<int64_t>(shape.rows, 33);
    SCOPED_TRACE(fmt::format("{} streams of {}", streams, shape.text()));
    check_case(shape, streams, random);
  }
}

/// Some are so large that exp overflows.
Array random_gates(Random& random, DType type, int64_t rows, int64_t cols) {
  return Array::of(type, rows, cols, [&](int64_t m, int64_t) {
    return uniform(random, -4, 4) * (m % 3 == 2 ? 1000 : 1);
  });
}

TEST_P(ResidualOp, MixStreams) {
  for_streams([&](const RowShape& shape, int64_t streams, Random& random) {
    const Array x = Array::random(random, shape.in, shape.rows, streams * shape.cols);
    const Array gates = random_gates(random, shape.out, x.rows, x.cols);
    const auto tolerance = [](int64_t, int64_t) { return kF32Work; };
    const auto build = [&](Stage& stage) -> Ops {
      return {MixStreams{
          stage.in(x, shape.placing), stage.in(gates, shape.placing),
          stage.out(Array::poison(shape.out, x.rows, shape.cols), shape.placing, tolerance)}};
    };
    expect_matches_reference(device(), build, kNotOnWebGpu);
  });
}

TEST_P(ResidualOp, AddToStreams) {
  for_streams([&](const RowShape& shape, int64_t streams, Random& random) {
    const Array x = Array::random(random, shape.in, shape.rows, shape.cols);
    const Array gates = random_gates(random, shape.in, x.rows, streams);
    const Array residual = Array::random(random, shape.out, x.rows, streams * x.cols);
    const auto tolerance = [](int64_t, int64_t) { return 2 * kF32Work; };
    const auto build = [&](Stage& stage) -> Ops {
      const auto in = [&](const Array& array) { return stage.in(array, shape.placing); };
      const auto out = [&](const Array& array) {
        return stage.out(array, shape.placing, tolerance);
      };
      const Array poison = Array::poison(shape.out, x.rows, residual.cols);
      const Tensor both = out(residual);
      return {AddToStreams{in(x), in(gates), both, both, 2},
              AddToStreams{in(x), {}, in(residual), out(poison), -0.3F},
              AddToStreams{.x = in(x), .y = out(poison)}};
    };
    expect_matches_reference(device(), build, kNotOnWebGpu);
  });
}

TEST_P(ResidualOp, MatchStreams) {
  constexpr double kScales[] = {1, -1, 0, 1e-9, -1e-9};
  for_streams([&](const RowShape& shape, int64_t streams, Random& random) {
    // Nearly all of a stream's products have one sign, so no sum is near the jump at zero.
    const Array x = Array::random(random, shape.in, shape.rows, streams * shape.cols);
    const Array z = Array::of(BF16, x.rows, x.cols, [&](int64_t m, int64_t col) {
      return x.at(m, col) * uniform(random, -0.1, 1) * kScales[(m + col / shape.cols) % 5];
    });
    const auto tolerance = [&](int64_t m, int64_t s) {
      return kF32Work * std::sqrt(std::abs(kScales[(m + s) % 5]) * std::sqrt(shape.cols));
    };
    const auto build = [&](Stage& stage) -> Ops {
      return {MatchStreams{
          stage.in(x, shape.placing), stage.in(z, shape.placing),
          stage.out(Array::poison(shape.out, x.rows, streams), shape.placing, tolerance)}};
    };
    expect_matches_reference(device(), build, kNotOnWebGpu);
  });
}

}  // namespace
}  // namespace packdot
