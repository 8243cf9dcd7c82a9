#include "ops/delta_net.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "core/check.h"
#include "ops/harness.h"
#include "support/devices.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(DeltaNetOp);

struct DeltaCase {
  std::vector<int32_t> tokens;  ///< of each sequence
  int size = 128;
  int key_heads = 1;
  int heads = 2;
  HeadOrder order = HeadOrder::Grouped;
  int padding = 0;
  /// Of each sequence. By default each has the slot of its own number as both.
  std::vector<int32_t> sources, targets;
  std::vector<int32_t> snapshots, snapshot_tokens;
  std::vector<std::vector<int32_t>> intermediates;  ///< for each token
  DType in = DType::F32;
  DType out = DType::F32;
  Placing placing = Placing::Packed;
  std::vector<double> rates = {-0.02, -1.5};  ///< heads take them in turn
  double values = 1;                          ///< the size of v and of the state
};

struct DeltaOperands {
  explicit DeltaOperands(const DeltaCase& given) : test(given) {
    using enum DType;
    std::vector<int32_t> totals = {0};
    for (const int32_t count : test.tokens) {
      if (given.sources.empty()) test.sources.push_back(static_cast<int32_t>(totals.size() - 1));
      totals.push_back(totals.back() + count);
    }
    if (test.targets.empty()) test.targets = test.sources;
    starts = Array::indices(totals);
    const int64_t rows = totals.back() + test.padding;
    const int64_t keys = int64_t{2} * test.key_heads * test.size;
    const int64_t width = int64_t{test.heads} * test.size;
    Random random(rows + test.size);
    qkv = Array::random(random, test.in, rows, keys + width);
    z = Array::random(random, test.in, rows, width, -2, 2);
    b = Array::random(random, test.in, rows, test.heads, -4, 4);
    a = Array::random(random, test.in, rows, test.heads, -3, 3);
    taps = Array::of(F32, DeltaNet::kTaps, qkv.cols, [&](int64_t, int64_t channel) {
      return uniform(random, -1, 1) * (channel < keys ? 1 : test.values);
    });
    rates = Array::of(F32, 1, test.heads,
                      [&](int64_t, int64_t h) { return test.rates[h % test.rates.size()]; });
    a_bias = Array::random(random, F32, 1, test.heads);
    norm = Array::random(random, test.in, 1, test.size, 0.5, 1.5);
    fill_states(random);
    if (test.intermediates.empty()) return;
    intermediates = Array::of(I32, std::ssize(test.intermediates), std::ssize(test.tokens),
                              [&](int64_t t, int64_t s) { return test.intermediates[t][s]; });
  }

  /// Heads that share q and k have the same history of them.
  void fill_states(Random& random) {
    const int64_t floats = delta_state_floats(1, test.size);
    const int64_t square = int64_t{test.size} * test.size;
    const int64_t slots = 2 * std::ssize(test.tokens) + 1;
    const Array history =
        Array::random(random, DType::F32, slots * test.key_heads, floats - square);
    states = Array::of(DType::F32, slots, test.heads * floats, [&](int64_t slot, int64_t col) {
      const int64_t head = col / floats, at = col % floats - square;
      if (at < 0) return uniform(random, -0.2, 0.2) * test.values;
      if (at >= int64_t{2} * kDeltaHistory * test.size) return uniform(random, -1, 1);
      const int64_t key_head = test.order == HeadOrder::Tiled
                                   ? head % test.key_heads
                                   : head / (test.heads / test.key_heads);
      return history.at(slot * test.key_heads + key_head, at);
    });
  }

  /// An element of S or o is off by a few roundings of the size of v: those of f32 or, on the
  /// tensor cores, of f16. The norm's eps keeps it from magnifying that by more than √10.
  DeltaNet stage_on(Stage& stage, const Device& tested) const {
    const bool chunked = Precision::of(tested).half_operands && test.size == 128 &&
                         test.intermediates.empty() && std::ranges::max(test.tokens) >= 16;
    const double error = kSigmas * (chunked ? rounding_noise(DType::F16) : 0x1p-20);
    const auto indices = [&](const std::vector<int32_t>& all) {
      return stage.in(Array::indices(all));
    };
    return {.qkv = stage.in(qkv, test.placing),
            .z = stage.in(z, test.placing),
            .b = stage.in(b, test.placing),
            .a = stage.in(a, test.placing),
            .taps = stage.in(taps, test.placing),
            .rates = stage.in(rates),
            .a_bias = stage.in(a_bias),
            .norm = {stage.in(norm, test.placing),
                     static_cast<float>(0.1 * test.values * test.values / test.size)},
            .head_order = test.order,
            .y = stage.out(Array::poison(test.out, z.rows, z.cols), test.placing,
                           [=, this](int64_t m, int64_t n) {
                             return error * std::sqrt(10) * std::abs(z.at(m, n)) *
                                    norm.values[n % test.size];
                           }),
            .query_starts = stage.in(starts),
            .states = stage.out(states, Placing::Packed,
                                [=, this](int64_t, int64_t) { return error * test.values; }),
            .sources = indices(test.sources),
            .targets = indices(test.targets),
            .snapshots = indices(test.snapshots),
            .snapshot_tokens = indices(test.snapshot_tokens),
            .intermediates = stage.in(intermediates, test.placing)};
  }

  DeltaCase test;
  Array qkv, z, b, a, taps, rates, a_bias, norm, starts, states, intermediates;
};

void expect_delta_net(const Device& device, const DeltaCase& test) {
  SCOPED_TRACE(fmt::format("{} sequences, the first of {} tokens; {} heads of {} over {}",
                           test.tokens.size(), test.tokens[0], test.heads, test.size,
                           test.key_heads));
  const DeltaOperands operands(test);
  expect_matches_reference(
      device, [&](Stage& stage) -> std::vector<Op> { return {operands.stage_on(stage, device)}; });
}

TEST_P(DeltaNetOp, FollowsItsFormula) {
  // q and k are the first unit vector and v is 20 there, so only S[0][0] is not 0. β is 1/2, and
  // the decay 1/4.
  DeltaOperands given(
      {.tokens = {2}, .size = 16, .heads = 1, .sources = {-1}, .targets = {0}, .rates = {-2}});
  const auto all = [](const Array& like, const std::function<double(int64_t, int64_t)>& value) {
    return Array::of(like.type, like.rows, like.cols, value);
  };
  given.qkv = all(given.qkv, [](int64_t, int64_t col) { return col % 16 == 0 ? 20 : 0; });
  given.taps = all(given.taps, [](int64_t tap, int64_t) { return tap == 3; });
  given.z = all(given.z, [](int64_t, int64_t) { return 30; });
  given.a = given.b = all(given.b, [](int64_t, int64_t) { return 0; });
  given.a_bias.values = {0};
  Stage stage(device());
  DeltaNet op = given.stage_on(stage, device());
  op.norm.eps = 1;
  device().run(op);
  const double first = 10, second = first / 4 + (20 - first / 4) / 2;
  EXPECT_NEAR(stage.read(op.states).at(0, 0), second, 1e-5);
  for (const auto& [m, state] : {std::pair(0, first), {1, second}}) {
    const double o = state / 4;
    EXPECT_NEAR(stage.read(op.y).at(m, 0),
                o / std::sqrt(o * o / 16 + 1) * given.norm.values[0] * 30, 1e-3);
    EXPECT_EQ(stage.read(op.y).at(m, 1), 0);
  }
}

TEST_P(DeltaNetOp, StepsAndPromptsInOneBatch) {
  for (const HeadOrder order : {HeadOrder::Grouped, HeadOrder::Tiled}) {
    expect_delta_net(device(), {.tokens = {1, 1, 1}, .key_heads = 2, .heads = 4, .order = order});
    expect_delta_net(device(), {.tokens = {1, 70, 0, 2, 16, 15, 32},
                                .key_heads = 2,
                                .heads = 6,
                                .order = order,
                                .padding = 11});
  }
  std::vector<int32_t> many(35, 1);
  many[3] = many[34] = 17;
  expect_delta_net(device(), {.tokens = many, .heads = 1});
  expect_delta_net(device(), {.tokens = {20}, .heads = 9});
}

TEST_P(DeltaNetOp, SizesTypesAndPlaces) {
  using enum DType;
  for (const int size : {16, 48, 128}) {
    expect_delta_net(device(), {.tokens = {37, 1},
                                .size = size,
                                .padding = 1,
                                .in = size == 48 ? F16 : BF16,
                                .out = size == 16 ? F16 : BF16,
                                .placing = size == 16 ? Placing::Strided : Placing::Misaligned});
  }
}

TEST_P(DeltaNetOp, SlotsAndSnapshots) {
  constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();
  // Two sequences fork from slot 0, two are new, and some snapshots and targets are none.
  expect_delta_net(device(), {.tokens = {70, 40, 1, 5, 33, 20, 18},
                              .sources = {0, 0, 1, -1, kLargest, 2, 3},
                              .targets = {4, 5, 1, 6, -1, 2, 3},
                              .snapshots = {7, 8, 9, 10, 11, 12, kLargest},
                              .snapshot_tokens = {45, 2, 1, 3, 33, 21, 5}});
}

TEST_P(DeltaNetOp, IntermediateStates) {
  // The second sequence is too short for its last slots, and the third is long enough for chunks.
  for (const auto& [size, placing] : {std::pair(128, Placing::Packed), {16, Placing::Strided}}) {
    expect_delta_net(
        device(),
        {.tokens = {4, 1, 20, 0, 3, 2},
         .size = size,
         .padding = 2,
         .snapshots = {12, -1, -1, -1, -1, -1},
         .snapshot_tokens = {2, 0, 0, 0, 0, 0},
         .intermediates = {{6, -1, -1, 3, 99, -1}, {7, 10, -1, -1, 11, -1}, {8, -1, 9, -1, -1, -1}},
         .placing = placing});
  }
}

TEST_P(DeltaNetOp, ValuesOfAnySizeAndAnyDecay) {
  for (const double values : {1e-9, 1e9}) {
    expect_delta_net(device(), {.tokens = {50, 1}, .values = values});
  }
  expect_delta_net(device(), {.tokens = {70, 1}, .heads = 4, .rates = {0, -1e-8, -40, -1e30}});
}

TEST_P(DeltaNetOp, WildIndicesStayWithinItsOperands) {
  DeltaOperands given({.tokens = {40, 40, 1}});
  given.starts = Array::indices({7, std::numeric_limits<int32_t>::max(), -5, 81});
  Stage stage(device());
  device().run(given.stage_on(stage, device()));
  const std::vector<std::string> after = stage.snapshot();
  stage.reset();
  const std::vector<std::string> before = stage.snapshot();
  for (size_t i = 0; i < after.size(); ++i) {
    const size_t margin = std::min<size_t>(after[i].size(), 256);
    EXPECT_TRUE(before[i].starts_with(after[i].substr(0, margin)));
    EXPECT_TRUE(before[i].ends_with(after[i].substr(after[i].size() - margin)));
  }
}

/// The state after 100,000 tokens. The first two heads forget a tenth in that time: one is written
/// to a little, and one not at all. The third never forgets, and the fourth forgets at once.
Array state_after_long_run(const Device& device, const Device& tested, int size) {
  constexpr int kPass = 2000, kPasses = 50;
  DeltaOperands given(
      {.tokens = {kPass}, .size = size, .heads = 4, .rates = {-1e-6, -1e-6, 0, -200}});
  for (int64_t m = 0; m < kPass; ++m) {
    given.a.at(m, 0) = given.a.at(m, 1) = 0.5;
    given.b.at(m, 0) = -11;
    given.b.at(m, 1) = -30;
  }
  Stage stage(device);
  const DeltaNet op = given.stage_on(stage, tested);
  for (int pass = 0; pass < kPasses; ++pass) device.run(op);
  return stage.read(op.states);
}

TEST_P(DeltaNetOp, StaysAccurateOver100000Tokens) {
  const bool chunked = Precision::of(device()).half_operands;
  for (const int size : chunked ? std::vector{16, 128} : std::vector{16}) {
    const Array expected = state_after_long_run(reference_device(), device(), size);
    const Array found = state_after_long_run(device(), device(), size);
    const int64_t floats = delta_state_floats(1, size);
    for (int head = 0; head < 4; ++head) {
      double error = 0, largest = 0;
      for (int64_t i = head * floats; i < head * floats + int64_t{size} * size; ++i) {
        error = std::max(error, std::abs(found.values[i] - expected.values[i]));
        largest = std::max(largest, std::abs(expected.values[i]));
      }
      // A decay that was rounded to f32 could leave the first head 0.3% off. Without writes, every
      // token rounds the state the same way, which is the worst that f32 can do.
      const double usual = size == 128 ? 2e-3 : 5e-4;
      EXPECT_LT(error / largest, head == 1 ? 100000 * 0x1p-24 : usual) << size << " " << head;
    }
  }
}

}  // namespace
}  // namespace packdot
