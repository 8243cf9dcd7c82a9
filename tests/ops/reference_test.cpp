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

TEST_F(Reference, TransposedLinearAddsUpRowsAndRoundsNothing) {
  const Tensor y = out(2, 3);
  run(TransposedLinear{in(2, {1, 2, -1, 0.5}), matrix(2, {1, 10, 100, 2, 0, -1}), y});
  expect(y, {5, 10, 98, 0, -10, -100.5});

  // Linear would round the 0.5 to zero. The second row has the scale 2.
  const Tensor scaled = out(1, 2);
  run(TransposedLinear{in(1, {254, 0.5}), matrix(2, {1, 127, 254, -4}, Format::W8A8), scaled});
  expect(scaled, {254 + 127, 254 * 127 - 2});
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

TEST_F(Reference, ActivationsAndTheCap) {
  const auto gelu = [](double g) {
    return g / 2 * (1 + std::tanh(0.7978845608 * (g + 0.044715 * g * g * g)));
  };
  const auto swish = [](double g) { return g / (1 + std::exp(-1.702 * g)); };
  const Tensor y = out(1, 3);
  run(SwiGlu{in(1, {1, -2, 3, 2, 1, -1}), y, Activation::GeluTanh});
  expect(y, {2 * gelu(1), gelu(-2), -gelu(3)});
  // The gate has no lower limit.
  run(SwiGlu{in(1, {9, -8, 1}), y, Activation::Clamped, in(1, {0, 20, -20})});
  expect(y, {swish(7), 8 * swish(-8), -6 * swish(1)});
  run(SoftCap{in(1, {kLn3, -1000, 0}), y, 2});
  expect(y, {1, -2, 0});
}

TEST_F(Reference, NormsOfTheResidual) {
  const Tensor heads = out(1, 6);
  run(RmsNorm{in(1, {1, 7, 1, 7, 2, 2}), heads, {in(3, {5, 5, 10, 5, 1, -1}), 0}});
  expect(heads, {1, 7, 2, 7, 1, -1});

  NormAdd op = {in(1, {1, 7}), {in(1, {10, 20}), 75}, in(1, {3, -4}), out(1, 2), 0.5F};
  run(op);
  expect(op.y, {2, 5});
  // The two norms give (1, 7) and (6, -6).
  op.z = in(1, {2, -2});
  op.x_norm = {in(1, {5, 5}), 0};
  op.z_norm = {in(1, {12, 12}), 12};
  run(op);
  expect(op.y, {5, -1});
}

TEST_F(Reference, Streams) {
  const Tensor two = out(1, 2), four = out(1, 4);
  run(MixStreams{in(1, {4, 8, 12, 16}), in(1, {0, kLn3, -kLn3, 0}), two});
  expect(two, {2.5, 7});
  run(AddToStreams{in(1, {4, 8}), in(1, {0, kLn3}), in(1, {1, 2, 3, 4}), four, 2});
  expect(four, {5, 10, 9, 16});
  run(AddToStreams{.x = in(1, {4, 8}), .y = four});
  expect(four, {4, 8, 4, 8});
  run(MatchStreams{in(1, {1, 2, 3, 2, 9, 0, 0, 0, 1e-9, 0, 0, 0, 0, 5, 0, 0}),
                   in(1, {1, 1, 1, 1, -2, 1, 1, 1, -1, 0, 0, 0, 5, 0, 0, 0}), four});
  expect(four, {2, -3, -1e-3, 0});
}

TEST_F(Reference, EachRowAndPartHasItsOwnAdapter) {
  // Of the second adapter, each part's first rank reads one input, and each output takes that.
  std::vector<double> a(2 * 2 * 16 * 8), b(2 * 2 * 16), x(2 * 8, 1);
  a[32 * 8] = 2, a[48 * 8 + 1] = 3, b[2 * 16] = 10, b[3 * 16] = 100, x[1] = 5;
  const AddLora op = {
      in(2, x), in(2, {1, 2, 3, 4}), in(1, {1, -1}, I32), in(64, a), in(4, b), out(2, 2), {1, 1}};
  run(op);
  expect(op.y, {21, 1502, 3, 4});
}

TEST_F(Reference, HeadsAndExpertsHaveTheirOwnWeightsAndBiases) {
  const auto stacked = [](int64_t rows, const std::vector<float>& values) {
    const PackedMatrix all = quantize(values, rows, std::ssize(values) / rows, Format::F32);
    return reference_device().load({&all, 1}, {.experts = 2});
  };
  const Tensor y = out(4, 1);
  run(HeadLinear{in(4, {1, 2, 1, 2, 3, 0, 0, 3}), stacked(2, {1, 10, -1, 100}), y});
  expect(y, {21, 199, 3, 300});

  // The second expert's gate is ln 3, and its up 4.
  const Experts op = {.x = in(1, {2}),
                      .gate_up = stacked(4, {9, 9, 1, 3}),
                      .down = stacked(2, {9, 2}),
                      .experts = in(1, {1}, I32),
                      .shares = in(1, {0.25}),
                      .y = out(1, 1),
                      .gate_up_bias = in(2, {9, 9, kLn3 - 2, -2}),
                      .down_bias = in(2, {9, -4})};
  run(op);
  expect(op.y, {1.5 * kLn3 - 1});
}

TEST_F(Reference, SinksAndMasks) {
  // With q = 0 each key weighs 1. Value t is t.
  const Tensor rows = stage_.in(Array::of(F16, 64, 1, [](int64_t t, int64_t) { return t; }));
  Attention op = {.q = in(2, {0, 0, 0, 0}),
                  .cache = {rows, rows},
                  .page_table = in(1, {0}, I32),
                  .query_starts = in(1, {0, 2}, I32),
                  .lengths = in(1, {40}, I32),
                  .y = out(2, 2)};
  // Both may see keys 3, 33 and 39, of which the last comes after the first query.
  op.mask = in(2, {8, 2 + 128, 8, 2 + 128}, I32);
  run(op);
  expect(op.y, {18, 18, 25, 25});
  op.sinks = in(1, {0, -INFINITY});
  run(op);
  expect(op.y, {12, 18, 18.75, 25});

  const Tensor mask = out(1, 2, I32);
  run(BlockMask{in(1, {1, -1, 8}, I32), in(1, {15}, I32), 4, mask});
  expect(mask, {0xF0, static_cast<int32_t>(0xF000000F)});
}

TEST_F(Reference, IndexScores) {
  // Key t is t, and the query is token 129. Its heads are 1 and -1.
  IndexScores op = {.q = in(1, {1, -1}),
                    .keys = stage_.in(Array::of(F16, 256, 1, [](int64_t t, int64_t) { return t; })),
                    .query_starts = in(1, {0, 1}, I32),
                    .ragged = {in(1, {0, 130}, I32), in(1, {0, 2}, I32), in(1, {0, 1}, I32)},
                    .y = in(6, {5, 5, 5, 5, 5, 5})};
  run(op);
  expect(op.y, {127, 129, 5, 0, -128, 5});
  op.pooled = 8;
  op.y = stage_.in(Array::of(F32, 17, 1, [](int64_t, int64_t) { return 5; }));
  run(op);
  expect(op.y.slice_rows(14, 3), {119, 127, 5});
}

TEST_F(Reference, CausalConvolution) {
  // The sums are 10 · 3 + 1, 10 · 4 + 2 and 10 · 1 + 20, which silu leaves as they are.
  const CausalConvolution op = {.x = in(4, {1, 2, 20, 9}),
                                .taps = in(2, {10, 1}),
                                .dilation = 2,
                                .residual = in(4, {1, 1, 1, 1}),
                                .y = out(4, 1),
                                .query_starts = in(1, {0, 3}, I32),
                                .states = in(3, {3, 4, 9, 9, 9, 9}),
                                .sources = in(1, {0}, I32),
                                .targets = in(1, {2}, I32),
                                .snapshots = in(1, {1}, I32),
                                .snapshot_tokens = in(1, {1}, I32)};
  run(op);
  expect(op.y, {32, 43, 31, 1});
  expect(op.states, {3, 4, 4, 1, 2, 20});
}

}  // namespace
}  // namespace packdot
