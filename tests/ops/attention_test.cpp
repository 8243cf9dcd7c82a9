#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/math.h"
#include "ops/attention_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;
using Ops = std::vector<Op>;

PACKDOT_DEVICE_SUITE(AttentionOp);

TEST_P(AttentionOp, HeadRatiosAndSizes) {
  const std::vector<AttentionCase> cases = {
      {.heads = 2, .kv_heads = 2, .size = 2, .page_tokens = 16},
      {.heads = 3, .kv_heads = 1, .size = 7, .in = F16, .out = BF16},
      {.heads = 7, .kv_heads = 1, .size = 20, .page_tokens = 16, .placing = Misaligned},
      {.heads = 32, .kv_heads = 1, .size = 32, .in = BF16, .out = F16, .lse = false},
      {.heads = 9, .kv_heads = 3, .size = 64, .out = BF16, .placing = Strided, .lse = false},
      {.heads = 2, .kv_heads = 2, .size = 80, .page_tokens = 128, .in = F16, .scale = 0.2F},
      {.heads = 8, .kv_heads = 2, .size = 128, .placing = Strided},
      {.heads = 2,
       .kv_heads = 1,
       .size = 128,
       .page_tokens = 16,
       .in = BF16,
       .out = BF16,
       .placing = Misaligned},
      {.heads = 3, .kv_heads = 1, .size = 200, .scale = -0.05F},
      {.heads = 4, .kv_heads = 1, .size = 256, .page_tokens = 128, .out = F16}};
  for (AttentionCase test : cases) {
    for (const auto& sequences : {kDecode, kRagged}) {
      test.sequences = sequences;
      expect_attention(device(), test);
    }
  }
}

TEST_P(AttentionOp, Prefill) {
  expect_attention(device(), {.sequences = {{300, 300}}, .heads = 2, .kv_heads = 1});
  expect_attention(device(), {.sequences = {{129, 200}}, .heads = 4, .kv_heads = 1, .size = 128});
  expect_attention(device(), {.sequences = {{65, 65}, {64, 128}}, .size = 32, .padding = 63});
}

TEST_P(AttentionOp, PrefillOverManyPages) {
  for (const int size : {64, 128, 256}) {
    for (const bool causal : {true, false}) {
      expect_attention(device(), {.sequences = {{70, 900}, {200, 200}, {33, 641}},
                                  .heads = 3,
                                  .kv_heads = 1,
                                  .size = size,
                                  .page_tokens = causal ? 64 : 256,
                                  .out = causal ? BF16 : F32,
                                  .causal = causal,
                                  .bad_pages = causal});
    }
  }
  // Enough blocks that none has to share its keys.
  expect_attention(device(), {.sequences = {{520, 520}}, .heads = 16, .kv_heads = 16, .out = F16});
  // Scores so far apart that later keys often outweigh all before them.
  expect_attention(device(),
                   {.sequences = {{520, 640}}, .heads = 16, .kv_heads = 16, .q_size = 40});
}

TEST_P(AttentionOp, LongCaches) {
  for (const double q_size : {0, 3}) {
    expect_attention(device(),
                     {.sequences = {{1, 5000}}, .heads = 8, .size = 128, .q_size = q_size});
    expect_attention(
        device(),
        {.sequences = {{1, 4097}, {1, 3}, {1, 1024}}, .page_tokens = 16, .q_size = q_size});
    expect_attention(device(), {.sequences = {{19, 5000}, {1, 70}},
                                .heads = 3,
                                .kv_heads = 1,
                                .size = 32,
                                .q_size = q_size});
  }
}

TEST_P(AttentionOp, ManySequences) {
  AttentionCase test = {.size = 32, .page_tokens = 16, .padding = 6};
  for (int s = 0; s < 150; ++s) test.sequences.push_back({s % 7 == 0 ? 0 : 1, 1 + s * 13 % 50});
  expect_attention(device(), test);
}

TEST_P(AttentionOp, OptionsAndEdges) {
  const std::vector<AttentionCase> cases = {
      {.padding = 5},
      {.causal = false},
      {.q_size = 0},
      {.q_size = 150},  // exp overflows unless the largest score is taken out
      {.page_tokens = 16, .bad_pages = true},
      {.causal = false, .bad_pages = true},
      {.page_tokens = 16, .table_pages = 2},  // clamps the lengths
      {.table_pages = 128}};
  for (AttentionCase test : cases) {
    for (const auto& sequences : {kDecode, kRagged}) {
      test.sequences = sequences;
      expect_attention(device(), test);
    }
  }
}

TEST_P(AttentionOp, QueriesThatSeeNothing) {
  expect_attention(device(), {.sequences = {{1, 0}, {1, 9}, {1, -3}}});
  expect_attention(device(), {.sequences = {{40, 7}, {2, 0}, {3, -70}}});
  expect_attention(device(), {.sequences = {{40, 7}, {2, 0}}, .causal = false});
  expect_attention(device(), {.sequences = {{0, 0}, {0, 5}}, .padding = 2});
}

/// The results are unspecified, so only guards and inputs are checked.
TEST_P(AttentionOp, WildIndicesStayInBounds) {
  const auto anything = [](int64_t, int64_t) { return INFINITY; };
  for (const int queries : {1, 20}) {
    Batch batch({.sequences = {{queries, 64}, {queries, 64}, {queries, 64}}, .table_pages = 1});
    batch.lengths = Array::indices({kLargestIndex, -kLargestIndex - 1, 64});
    for (const auto& starts : {std::vector{0, 1000, 2000, kLargestIndex},
                               {-5, 2, 1, 3},
                               {kLargestIndex, -kLargestIndex - 1, kLargestIndex, 0}}) {
      batch.starts = Array::indices(starts);
      Stage stage(device());
      device().run(batch.stage_on(stage, anything, anything));
      stage.expect_like(stage);
    }
  }
}

TEST_P(AttentionOp, KvAppend) {
  struct Case {
    int rows, kv_heads, size, page_tokens;
    DType type;
    Placing placing;
  };
  constexpr Case kCases[] = {{1, 8, 128, 64, F32, Packed},   {9, 1, 2, 16, F16, Misaligned},
                             {17, 3, 7, 16, BF16, Strided},  {33, 2, 20, 128, F32, Misaligned},
                             {129, 3, 64, 64, F32, Strided}, {65, 1, 256, 16, BF16, Packed},
                             {5, 2, 512, 32, F32, Packed},   {9, 1, 576, 64, BF16, Strided}};
  Random random(1);
  for (const Case& test : kCases) {
    SCOPED_TRACE(fmt::format("{} rows, head size {}", test.rows, test.size));
    const int width = test.kv_heads * test.size;
    const int64_t slot_count = round_up(2 * test.rows, test.page_tokens);
    const Array kv = Array::random(random, test.type, test.rows, 2 * width, -1e5, 1e5);
    const Array slots = Array::of(I32, 1, test.rows, [&](int64_t, int64_t m) {
      const int64_t outside[] = {-1, slot_count, kLargestIndex};
      return m % 3 == 2 ? outside[m / 3 % 3] : slot_count - 1 - m * 11 % slot_count;
    });
    const Array pool = Array::random(random, F16, slot_count * test.kv_heads, test.size);
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      const Tensor both = stage.in(kv, test.placing);
      return {KvAppend{both.slice_cols(0, width),
                       both.slice_cols(width, width),
                       stage.in(slots, test.placing),
                       {stage.out(pool), stage.out(pool), test.kv_heads, test.page_tokens}}};
    });
  }
}

TEST_P(AttentionOp, KvAppendWithItsRope) {
  struct Case {
    int rows, kv_heads, size, axes;
    DType type;
    Placing placing;
    RopePairing pairing;
  };
  using enum RopePairing;
  constexpr Case kCases[] = {{70, 5, 128, 4, F16, Packed, Adjacent},
                             {1, 2, 64, 1, F32, Strided, Halves},
                             {9, 3, 20, 2, F32, Misaligned, Adjacent},
                             {33, 1, 512, 1, BF16, Packed, Halves}};
  Random random(2);
  for (const Case& test : kCases) {
    SCOPED_TRACE(fmt::format("head size {}", test.size));
    const int width = test.kv_heads * test.size;
    const int64_t slot_count = round_up(2 * test.rows, 16);
    const Array q = Array::random(random, test.type, test.rows, 2 * width);
    const Array k = Array::random(random, test.type, test.rows, width);
    const Array v = Array::random(random, test.type, test.rows, width, -1e5, 1e5);
    const Array slots = Array::of(I32, 1, test.rows, [&](int64_t, int64_t m) {
      return m % 4 == 3 ? (m % 8 == 3 ? -1 : slot_count) : slot_count - 1 - 2 * m;
    });
    const Array positions = Array::random(random, I32, test.axes, test.rows, 0, 60);
    const Array frequencies = Array::random(random, F32, 1, test.size / 2, 0, 1);
    const Array norm = Array::random(random, F32, 1, test.size, 0.2, 0.4);
    const Array pool = Array::random(random, F16, slot_count * test.kv_heads, test.size);
    // Keys are within ±1. Run apart, the ops round them to the type of k on their way.
    const double error = 0x1p-19 + (test.type == BF16 ? 0x1p-8 : test.type == F16 ? 0x1p-11 : 0);
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      const auto within = [](double bound) { return [=](int64_t, int64_t) { return bound; }; };
      const QkNormRope rope = {.q = stage.out(q, test.placing, within(0x1p-19)),
                               .k = stage.out(k, test.placing, within(INFINITY)),
                               .positions = stage.in(positions),
                               .frequencies = stage.in(frequencies),
                               .pairing = test.pairing,
                               .k_norm = {stage.in(norm)}};
      KvAppend append = {
          rope.k,
          stage.in(v, test.placing),
          stage.in(slots),
          {stage.out(pool, Packed, within(error)), stage.out(pool), test.kv_heads, 16}};
      if (&stage.device() == &reference_device()) return {rope, append};
      append.rope = rope;
      return {append};
    });
  }
}

/// Hopper cuts the last tiles of one long sequence between blocks, but not those of two sequences.
TEST_P(AttentionOp, TilesThatAreCutGiveTheSameBits) {
  if (!device().info().name.starts_with("cuda")) GTEST_SKIP() << "only CUDA cuts them";
  const AttentionCase cases[] = {
      {.sequences = {{1536, 1536}},
       .heads = 24,
       .kv_heads = 24,
       .size = 128,
       .in = F16,
       .out = BF16},
      {.sequences = {{700, 901}},
       .heads = 27,
       .kv_heads = 9,
       .padding = 50,
       .in = F16,
       .q_size = 40,
       .bad_pages = true},
      {.sequences = {{1100, 70}},
       .heads = 20,
       .kv_heads = 20,
       .padding = 9,
       .in = F16,
       .sinks = true},
      {.sequences = {{1408, 400}}, .heads = 24, .kv_heads = 12, .page_tokens = 256},
      {.sequences = {{1100, 0}}, .heads = 20, .kv_heads = 5}};
  for (AttentionCase test : cases) {
    test.causal = false;
    const auto [queries, length] = test.sequences.front();
    Batch batch(test);
    Stage stage(device());
    const Attention alone = batch.stage_on(stage, {}, {});
    batch.starts = Array::indices({0, queries, queries});
    batch.lengths = Array::indices({length, 0});
    batch.table = Array::of(I32, 2, batch.table.cols,
                            [&](int64_t, int64_t i) { return batch.table.at(0, i); });
    const Attention of_two = batch.stage_on(stage, {}, {});
    device().record({alone, alone, of_two}).run();
    EXPECT_TRUE(stage.read(alone.y).values == stage.read(of_two.y).values) << queries;
    if (alone.lse) {
      EXPECT_TRUE(stage.read(alone.lse).values == stage.read(of_two.lse).values) << queries;
    }
  }
}

/// One recording serves batches that differ in everything but their sizes.
TEST_P(AttentionOp, ProgramsReadIndicesWhenTheyRun) {
  const std::vector<std::vector<Span>> steps = {
      {{1, 1}, {1, 1}, {1, 1}}, {{1, 700}, {0, 0}, {1, 66}}, {{2, 65}, {1, 9}, {0, 0}}};
  for (const int rows : {3, 48}) {
    const Batch full({.sequences = {{rows - 2, 704}, {1, 704}, {1, 704}}, .size = 32});
    // Fewer keys leave less to average over, so only the lse's bound holds for every step.
    const Bounds bounds(full, Precision::of(device()));
    const auto y_bound = [&](int64_t m, int64_t col) { return bounds.lse()(m, col / 32); };
    Stage actual(device());
    Stage expected(reference_device());
    const Attention recorded = full.stage_on(actual, y_bound, bounds.lse());
    const Attention direct = full.stage_on(expected, {}, {});
    const Program program = device().record({recorded});
    Array table = full.table;
    for (const auto& step : steps) {
      const int first = step[0].queries * rows / 3;
      const int second = first + step[1].queries;
      const Array starts = Array::indices({0, first, second, second + step[2].queries});
      const Array lengths = Array::indices({step[0].length, step[1].length, step[2].length});
      std::rotate(table.values.begin(), table.values.begin() + table.cols, table.values.end());
      for (const auto& [stage, op] : {std::pair{&actual, &recorded}, {&expected, &direct}}) {
        stage->write(op->query_starts, starts);
        stage->write(op->lengths, lengths);
        stage->write(op->page_table, table);
      }
      program.run();
      reference_device().run(direct);
      actual.expect_like(expected);
    }
  }
}

TEST_P(AttentionOp, KvAppendWhereTheValuesAreTheKeys) {
  Random random(2);
  for (const auto& [size, placing] : {std::pair(576, Strided), {7, Misaligned}}) {
    const Array k = Array::random(random, F32, 5, 2 * size, -1e5, 1e5);
    const Array pool = Array::random(random, F16, 64, size);
    expect_matches_reference(device(), [&, placing = placing](Stage& stage) -> Ops {
      const Tensor rows = stage.in(k, placing), pages = stage.out(pool);
      return {KvAppend{
          rows, rows, stage.in(Array::indices({31, -1, 0, 32, 17})), {pages, pages, 2, 16}}};
    });
  }
}

}  // namespace
}  // namespace packdot
