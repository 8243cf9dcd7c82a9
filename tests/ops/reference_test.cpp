// The oracle itself, against values worked out by hand.
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "ops/harness.h"

namespace packdot {
namespace {

using enum DType;

class Reference : public testing::Test {
 protected:
  Tensor in(int64_t rows, std::vector<double> values, DType type = F32) {
    const int64_t cols = std::ssize(values) / rows;
    return stage_.in({type, rows, cols, std::move(values)});
  }
  Tensor out(int64_t rows, int64_t cols, DType type = F32) {
    return stage_.out(Array::poison(type, rows, cols));
  }
  static Matrix matrix(int64_t rows, const std::vector<float>& values,
                       Format format = Format::F32) {
    return reference_device().load(quantize(values, rows, std::ssize(values) / rows, format));
  }
  static void run(const Op& op) { reference_device().run(op); }

  void expect(const Tensor& tensor, const std::vector<double>& expected) {
    const std::vector<double> actual = stage_.read(tensor).values;
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      if (actual[i] != expected[i]) {
        EXPECT_NEAR(actual[i], expected[i], 1e-6) << "at " << i;
      }
    }
  }

  Stage stage_{reference_device()};
};

const double kLn3 = std::log(3.0);  // silu(ln 3) = 3/4 · ln 3

TEST_F(Reference, LinearAppliesItsStepsInOrder) {
  const Tensor y = out(2, 2);
  run(Linear{in(2, {1, 2, 3, -1, 0, 4}), matrix(2, {1, 10, 100, 2, 0, -1}), y});
  expect(y, {321, -1, 399, -6});

  // The norm gives (1, 7) / √(25 + 75) · (10, 20) = (1, 14), and the rows ln 3 and 16.
  const Tensor fused = out(1, 1);
  run(Linear{.x = in(1, {1, 7}),
             .weights = matrix(2, {-14, 1, 1, 1}),
             .y = fused,
             .norm = {in(1, {10, 20}), 75},
             .bias = in(1, {kLn3, 1}),
             .swiglu = true,
             .residual = in(1, {-5}),
             .gate = in(1, {0.5})});
  expect(fused, {-5 + 0.5 * (0.75 * kLn3 * 16)});
}

TEST_F(Reference, W8a8RoundsActivationsAwayFromZero) {
  const Tensor y = out(2, 1);
  // A step of 2 turns the first row into 127, 1, -3, 0.
  run(Linear{in(2, {254, 1, -5, 0.9, 0, 0, 0, 0}), matrix(1, {1, 10, 100, 127}, Format::W8A8), y});
  expect(y, {2 * (127 + 10 - 300), 0});
}

TEST_F(Reference, ElementwiseOps) {
  const Tensor normed = out(1, 4);
  run(RmsNorm{in(1, {1, 7, -2, 2}), normed, {in(1, {5, 10}), 0}});
  expect(normed, {1, 14, -5, 10});

  const Tensor gated = out(1, 3);
  run(SwiGlu{in(1, {kLn3, -kLn3, -1000, 4, 8, 1}), gated});
  expect(gated, {3 * kLn3, -2 * kLn3, 0});

  const Tensor ids = in(1, {1, 2, 0, -1}, I32);
  const Tensor embedded = out(4, 2);
  run(Embed{matrix(2, {1, 2, 3, 4}), ids, embedded});
  expect(embedded, {3, 4, 0, 0, 1, 2, 0, 0});

  const Tensor gathered = out(4, 1, F16);
  run(GatherRows{in(2, {1e6, -1e6}), ids, gathered});
  expect(gathered, {-INFINITY, 0, INFINITY, 0});

  const Tensor best = out(1, 3, I32);
  run(Argmax{in(3, {1, 3, 3, NAN, NAN, NAN, NAN, -INFINITY, NAN}), best});
  expect(best, {1, 0, 1});
}

TEST_F(Reference, RopeTurnsTheRightPairs) {
  const auto turn = [&](RopePairing pairing, const std::vector<double>& expected) {
    // Position 2 makes a quarter turn of pair 0 and none of pair 1.
    const QkNormRope op = {.q = in(1, {0.1, 0.2, 0.3, 0.4}),
                           .k = in(1, {3, 3, 3, 3}),
                           .positions = in(1, {2}, I32),
                           .frequencies = in(1, {std::numbers::pi / 4, 0}),
                           .magnitude = 10,
                           .pairing = pairing,
                           .k_norm = {in(1, {0.1, 0.2, 0.3, 0.4}), 0}};
    run(op);
    expect(op.q, expected);
    expect(op.k, expected);
  };
  turn(RopePairing::Adjacent, {-2, 1, 3, 4});
  turn(RopePairing::Halves, {-3, 2, 1, 4});
}

TEST_F(Reference, AttentionWeighsTheVisibleKeys) {
  // Two KV heads of size 1. The sequence's two tokens lie in page 1; its keys are 0 and 1.
  const KvPages cache = {out(64, 1, F16), out(64, 1, F16), 2, 16};
  run(KvAppend{in(3, {0, 0, 1, 1, 9, 9}), in(3, {4, -4, 8, 0, 9, 9}), in(1, {16, 17, -1}, I32),
               cache});
  expect(cache.values.slice_rows(32, 2), {4, 8});
  expect(cache.values.slice_rows(48, 2), {-4, 0});

  // Heads 0 and 2 weigh the keys equally, and heads 1 and 3 as 1 to 3.
  Attention op = {.q = in(3, {0, kLn3, 0, kLn3, 0, kLn3, 0, kLn3, 1, 1, 1, 1}),
                  .cache = cache,
                  .page_table = in(1, {1}, I32),
                  .query_starts = in(1, {0, 2}, I32),
                  .lengths = in(1, {2}, I32),
                  .y = out(3, 4),
                  .lse = out(3, 4)};
  run(op);
  const double ln2 = std::numbers::ln2;
  expect(op.y, {4, 4, -4, -4, 6, 7, -2, -1, 0, 0, 0, 0});
  expect(op.lse.slice_cols(0, 2), {0, 0, ln2, 2 * ln2, -INFINITY, -INFINITY});

  op.causal = false;
  op.scale = -1;
  run(op);
  expect(op.y.slice_rows(0, 1), {6, 5, -2, -3});
}

}  // namespace
}  // namespace packdot
