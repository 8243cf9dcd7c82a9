#include <gtest/gtest.h>

#include <cmath>

#include "ops/harness.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;
using Ops = std::vector<Op>;

PACKDOT_DEVICE_SUITE(ShortlistOp);

TEST_P(ShortlistOp, RelevanceByHand) {
  Stage stage(device());
  // Two queries on one KV head. Channel 0 lies within [-1, 2], and channel 1 within [3, 5].
  const PageRelevance op = {.q = stage.in({F32, 1, 4, {1, -1, -2, 10}}),
                            .bounds = stage.in({F16, 1, 4, {-1, 3, 2, 5}}),
                            .page_table = stage.in(Array::indices({1, 0, 0})),
                            .query_starts = stage.in(Array::indices({0, 1})),
                            .valid = stage.in(Array::indices({2})),
                            .y = stage.out({F32, 3, 1, {7, 7, 7}})};
  device().run(op);
  EXPECT_EQ(stage.read(op.y).values, (std::vector<double>{INFINITY, (2 - 3) + (2 + 50), 7}));
}

TEST_P(ShortlistOp, Relevance) {
  Random random(1);
  for (const int size : {7, 64, 256, 576}) {
    for (const Placing placing : kPlacings) {
      const Array q = Array::random(random, kFloatTypes[size % 3], 9, 6 * size);
      const Array bounds = Array::random(random, F16, 11 * 2, 2 * size);
      const Array table = Array::random(random, I32, 3, 20, -2, 13);
      const Array valid = Array::indices({1, 20, 21, 0, -4, 13, 14, 15, 3});
      const auto tolerance = [&](int64_t, int64_t) { return kSigmas * 0x1p-23 * 3 * size; };
      expect_matches_reference(device(), [&](Stage& stage) -> Ops {
        return {PageRelevance{stage.in(q, placing), stage.in(bounds, placing), 2,
                              stage.in(table, placing), stage.in(Array::indices({0, 5, 5, 8})),
                              stage.in(valid),
                              stage.out(Array::poison(F32, 2 * 20, 9), placing, tolerance)}};
      });
    }
  }
}

PACKDOT_DEVICE_SUITE(TopBlocksOp);

TEST_P(TopBlocksOp, ByHand) {
  Stage stage(device());
  const Tensor scores = stage.in({F32, 8, 1, {-9, NAN, -0.0, 5, 0.0, -INFINITY, -8, 99}});
  const auto top = [&](int k, int valid, int force_begin, int force_end) {
    const Tensor y = stage.out(Array::poison(I32, 1, k));
    device().run(
        TopBlocks{scores, 1, stage.in(Array::indices({valid})), force_begin, force_end, y});
    return stage.read(y).values;
  };
  using List = std::vector<double>;
  EXPECT_EQ(top(3, 8, 0, 0), (List{2, 3, 7}));
  EXPECT_EQ(top(3, 7, 1, 1), (List{0, 3, 6}));
  EXPECT_EQ(top(5, 6, 0, 0), (List{0, 1, 2, 3, 4}));
  EXPECT_EQ(top(4, 2, 2, 2), (List{0, 1, -1, -1}));
  EXPECT_EQ(top(1, -5, 0, 1), (List{-1}));
  EXPECT_TRUE(
      refuses([&] { top(3, 8, 2, 2); }, "the first 2 and the last 2 blocks into a list of 3"));
}

TEST_P(TopBlocksOp, OfManyTokens) {
  Random random(3);
  const Array scores = Array::random(random, F32, 2 * 1100, 19);
  const Array valid = Array::of(I32, 1, 19, [](int64_t, int64_t m) { return 4 * m * m; });
  for (const int k : {5, 40}) {
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      return {TopBlocks{stage.in(scores), 2, stage.in(valid), 1, 2,
                        stage.out(Array::poison(I32, 19, 2 * k))}};
    });
  }
}

TEST_P(TopBlocksOp, WithThousandsOfTies) {
  Random random(2);
  for (const auto& [blocks, k] :
       {std::pair(1, 1), {9, 16}, {300, 16}, {2500, 32}, {1030, 33}, {5000, 2048}, {40000, 2048}}) {
    const Array scores = Array::of(F32, 3 * blocks, 5, [&](int64_t, int64_t) {
      const double choices[] = {-INFINITY, -1.5, -0.0, 0.0, 2, INFINITY, NAN};
      return choices[random() % 7];
    });
    const Array valid = Array::indices({blocks, blocks / 2, 0, blocks + 1, 1});
    for (const int forced : {0, 1}) {
      expect_matches_reference(device(), [&, k = k](Stage& stage) -> Ops {
        return {TopBlocks{stage.in(scores, Strided), 3, forced == 0 ? Tensor() : stage.in(valid),
                          forced * k / 4, forced,
                          stage.out(Array::poison(I32, 5, 3 * k), Strided)}};
      });
    }
  }
}

}  // namespace
}  // namespace packdot
