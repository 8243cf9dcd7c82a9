#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "core/check.h"
#include "ops/row_shapes.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;
using Ops = std::vector<Op>;

PACKDOT_DEVICE_SUITE(ElementwiseOp);

TEST_P(ElementwiseOp, RmsNorm) {
  constexpr double kScales[] = {1, 1e-5, 1e5, 0, 1e-3};
  Random random(1);
  for (const RowShape& shape : kRowShapes) {
    for (const int heads : {1, 3}) {
      SCOPED_TRACE(fmt::format("{}, {} heads", shape.text(), heads));
      const Array x =
          Array::of(shape.in, shape.rows, heads * shape.cols, [&](int64_t m, int64_t k) {
            return uniform(random, -1, 1) * kScales[(m + k / shape.cols) % 5];
          });
      const Array weight = Array::random(random, shape.out, 1, shape.cols, -2, 2);
      // Normalised uniform values stay near √3, and the weights below 2.
      const auto tolerance = [](int64_t, int64_t) { return 4 * kF32Work; };
      expect_matches_reference(device(), [&](Stage& stage) -> Ops {
        const Norm norm = {stage.in(weight, shape.placing), 1e-6F};
        const Tensor y =
            stage.out(Array::poison(shape.out, x.rows, x.cols), shape.placing, tolerance);
        const Tensor both = stage.out(x, shape.placing, tolerance);
        return {RmsNorm{stage.in(x, shape.placing), y, norm}, RmsNorm{both, both, norm}};
      });
    }
  }
}

TEST_P(ElementwiseOp, RmsNormWithSeveralRowsOfWeights) {
  Random random(1);
  for (const RowShape& shape : kRowShapes) {
    SCOPED_TRACE(shape.text());
    const int64_t runs = shape.rows % 2 == 0 ? 3 : 6;
    const Array x =
        Array::random(random, shape.in, std::min<int64_t>(shape.rows, 9), runs * shape.cols);
    const Array weight = Array::random(random, shape.out, 3, shape.cols, -2, 2);
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      const Tensor both =
          stage.out(x, shape.placing, [](int64_t, int64_t) { return 4 * kF32Work; });
      return {RmsNorm{both, both, {stage.in(weight, shape.placing)}}};
    });
  }
}

TEST_P(ElementwiseOp, SoftCap) {
  constexpr double kScales[] = {60, 1e-5, 65504, 0, 2};
  Random random(2);
  for (const RowShape& shape : kRowShapes) {
    SCOPED_TRACE(shape.text());
    const float cap = shape.rows % 3 == 0 ? 0.5F : 30.0F;
    const Array x = Array::of(shape.in, shape.rows, shape.cols, [&](int64_t m, int64_t) {
      return uniform(random, -1, 1) * kScales[m % 5];
    });
    const auto tolerance = [&](int64_t, int64_t) { return kF32Work * cap; };
    const Array y = Array::poison(shape.out, shape.rows, shape.cols);
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      const Tensor both = stage.out(x, shape.placing, tolerance);
      return {SoftCap{stage.in(x, shape.placing), stage.out(y, shape.placing, tolerance), cap},
              SoftCap{both, both, cap}};
    });
  }
}

TEST_P(ElementwiseOp, SwiGlu) {
  constexpr double kScales[] = {4, 1e-5, 65504, 0, 100};
  Random random(2);
  for (const RowShape& shape : kRowShapes) {
    SCOPED_TRACE(shape.text());
    const Array x = Array::of(shape.in, shape.rows, 2 * shape.cols, [&](int64_t m, int64_t) {
      return uniform(random, -1, 1) * kScales[m % 5];
    });
    const auto tolerance = [&](int64_t m, int64_t f) {
      return kF32Work * std::abs(x.at(m, f) * x.at(m, shape.cols + f));
    };
    const Array y = Array::poison(shape.out, shape.rows, shape.cols);
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      return {SwiGlu{stage.in(x, shape.placing), stage.out(y, shape.placing, tolerance)}};
    });
  }
}

TEST_P(ElementwiseOp, SigmoidGate) {
  Random random(2);
  for (const RowShape& shape : kRowShapes) {
    SCOPED_TRACE(shape.text());
    const Array x = Array::random(random, shape.in, shape.rows, shape.cols);
    const Array gate = Array::of(shape.in, shape.rows, shape.cols, [&](int64_t m, int64_t) {
      return uniform(random, -4, 4) * (m % 2 == 0 ? 1 : 1000);
    });
    const Array y = Array::poison(shape.out, shape.rows, shape.cols);
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      return {SigmoidGate{stage.in(x, shape.placing), stage.in(gate, shape.placing),
                          stage.out(y, shape.placing, [](int64_t, int64_t) { return kF32Work; })}};
    });
  }
}

TEST_P(ElementwiseOp, GatherRows) {
  Random random(3);
  for (const RowShape& shape : kRowShapes) {
    SCOPED_TRACE(shape.text());
    const auto rows = static_cast<int32_t>(shape.rows);
    const Array x = Array::random(random, shape.in, rows, shape.cols, -1e5, 1e5);
    const Array indices = Array::indices(
        {rows - 1, 0, rows, rows / 2, -1, 0, std::numeric_limits<int32_t>::max(), rows / 3});
    const Array y = Array::poison(shape.out, indices.cols, shape.cols);
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      return {GatherRows{stage.in(x, shape.placing), stage.in(indices, shape.placing),
                         stage.out(y, shape.placing)}};
    });
  }
}

TEST_P(ElementwiseOp, GatherCols) {
  Random random(3);
  for (const RowShape& shape : kRowShapes) {
    SCOPED_TRACE(shape.text());
    const Array x = Array::random(random, shape.in, shape.rows, shape.cols, -1e4, 1e4);
    // Each of these reaches one past both ends.
    const auto indices = [&](int64_t rows, int64_t cols, int64_t count) {
      return Array::of(DType::I32, rows, cols, [&](int64_t, int64_t) {
        return std::floor(uniform(random, -1, static_cast<double>(count) + 1));
      });
    };
    const Array columns = indices(3, 21, shape.cols);
    for (const int64_t each : {0, 2}) {
      const Array orders = each > 0 ? indices(shape.rows, each, 3) : Array();
      const Array y =
          Array::poison(shape.out, shape.rows * std::max<int64_t>(each, 1), columns.cols);
      expect_matches_reference(device(), [&](Stage& stage) -> Ops {
        return {GatherCols{stage.in(x, shape.placing), stage.in(columns, shape.placing),
                           stage.out(y, shape.placing), stage.in(orders, shape.placing)}};
      });
    }
  }
}

TEST_P(ElementwiseOp, Argmax) {
  std::vector<RowShape> shapes(std::begin(kRowShapes), std::end(kRowShapes));
  shapes.push_back({1, 151669, F32, F32, Packed});
  shapes.push_back({8, 49152, F32, F32, Misaligned});
  Random random(4);
  for (const RowShape& shape : shapes) {
    SCOPED_TRACE(shape.text());
    const Array x =
        Array::of(shape.in, shape.rows, shape.cols, [&](int64_t m, int64_t col) -> double {
          const double value = uniform(random, -9, -1);
          switch (m % 8) {
            case 1: return std::round(value);  // many ties
            case 2: return col % 3 == 0 ? NAN : value;
            case 3: return NAN;
            case 4: return col == shape.cols - 1 ? 0 : value;
            case 5: return col < shape.cols / 2 ? NAN : -INFINITY;
            case 6: return col == shape.cols / 3 ? -0.0 : col == shape.cols / 2 ? 0.0 : value;
            case 7: return col >= shape.cols / 2 ? INFINITY : value;
            default: return value;
          }
        });
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      return {Argmax{stage.in(x, shape.placing),
                     stage.out(Array::poison(I32, 1, shape.rows), shape.placing)}};
    });
  }
}

struct RopeCase {
  int64_t rows, heads, kv_heads, size;
  DType type;
  Placing placing;
  int last_position;
  float magnitude = 1;
  int axes = 1;
};

void expect_rope(const Device& device, const RopeCase& test, RopePairing pairing, bool q_norm,
                 bool k_norm) {
  SCOPED_TRACE(fmt::format("{} rows, head size {}, pairing {}, norms {} {}", test.rows, test.size,
                           static_cast<int>(pairing), q_norm, k_norm));
  Random random(test.size);
  const int64_t q_cols = test.heads * test.size;
  const int64_t k_cols = test.kv_heads * test.size;
  const Array qkv = Array::random(random, test.type, test.rows, q_cols + 2 * k_cols);
  const Array positions = Array::of(I32, test.axes, test.rows, [&](int64_t, int64_t m) {
    return m == 0 ? test.last_position : m == 1 ? 0 : uniform(random, 0, test.last_position);
  });
  const Array frequencies = Array::of(F32, 1, test.size / 2, [&](int64_t, int64_t j) {
    return std::pow(1e6, -2.0 * static_cast<double>(j) / static_cast<double>(test.size));
  });
  const Array q_weight = q_norm ? Array::random(random, F32, 1, test.size) : Array{};
  const Array k_weight = k_norm ? Array::random(random, test.type, 1, test.size) : Array{};
  // A pair's length stays below 3, normalised or not. The v columns are not to be touched.
  const auto tolerance = [&](int64_t, int64_t col) {
    return col < q_cols + k_cols ? 3 * kF32Work * test.magnitude : 0;
  };
  expect_matches_reference(device, [&](Stage& stage) -> Ops {
    const Tensor all = stage.out(qkv, test.placing, tolerance);
    return {QkNormRope{.q = all.slice_cols(0, q_cols),
                       .k = k_cols > 0 ? all.slice_cols(q_cols, k_cols) : Tensor{},
                       .positions = stage.in(positions, test.placing),
                       .frequencies = stage.in(frequencies, test.placing),
                       .magnitude = test.magnitude,
                       .pairing = pairing,
                       .q_norm = {stage.in(q_weight, test.placing), 1e-6F},
                       .k_norm = {stage.in(k_weight, test.placing), 1e-2F}}};
  });
}

TEST_P(ElementwiseOp, QkNormRope) {
  constexpr RopeCase kCases[] = {
      {1, 32, 8, 128, F32, Packed, 131071, 1.1386F}, {3, 1, 1, 2, F32, Misaligned, 100},
      {9, 7, 1, 20, F16, Misaligned, 4096},          {33, 9, 3, 64, F32, Strided, 1 << 20},
      {17, 4, 4, 80, BF16, Packed, 32768, 1.25F},    {129, 2, 1, 256, F16, Strided, 65535}};
  for (const RopeCase& test : kCases) {
    for (const RopePairing pairing : {RopePairing::Adjacent, RopePairing::Halves}) {
      expect_rope(device(), test, pairing, false, false);
      expect_rope(device(), test, pairing, true, true);
      expect_rope(device(), test, pairing, test.rows % 3 == 0, test.rows % 3 != 0);
    }
  }
}

TEST_P(ElementwiseOp, RopeWithSeveralAxes) {
  constexpr RopeCase kCases[] = {{9, 3, 3, 128, F32, Packed, 511, 1, 4},
                                 {5, 2, 1, 8, F16, Misaligned, 64, 1, 4},
                                 {33, 1, 1, 36, BF16, Strided, 4096, 1, 3}};
  for (const RopeCase& test : kCases) {
    expect_rope(device(), test, RopePairing::Adjacent, true, true);
    expect_rope(device(), test, RopePairing::Halves, false, false);
  }
}

TEST_P(ElementwiseOp, RopeOfWideHeadsOrWithoutKeys) {
  constexpr RopeCase kCases[] = {{1, 8, 2, 512, F32, Packed, 131071},
                                 {9, 3, 1, 576, BF16, Strided, 4096, 1.25F},
                                 {3, 2, 1, 258, F16, Misaligned, 100},
                                 {5, 20, 0, 576, F32, Packed, 65535},
                                 {33, 5, 0, 64, F16, Misaligned, 4096}};
  for (const RopeCase& test : kCases) {
    expect_rope(device(), test, RopePairing::Adjacent, test.rows % 3 == 0, false);
    expect_rope(device(), test, RopePairing::Halves, test.rows % 3 != 0, test.kv_heads > 0);
  }
}

TEST_P(ElementwiseOp, WeightedSum) {
  Random random(7);
  for (const RowShape& shape : kRowShapes) {
    SCOPED_TRACE(shape.text());
    const Array x = Array::random(random, shape.in, shape.rows, shape.cols);
    const Array z = Array::random(random, shape.out, shape.rows, shape.cols);
    const Array poison = Array::poison(shape.out, x.rows, x.cols);
    const auto tolerance = [](int64_t, int64_t) { return 0x1p-21; };
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      const Tensor both = stage.out(x, shape.placing, tolerance);
      return {WeightedSum{stage.in(x, shape.placing), stage.out(poison, shape.placing)},
              WeightedSum{both, both, 0.3F, stage.in(z, shape.placing), -1.7F}};
    });
  }
}

}  // namespace
}  // namespace packdot
