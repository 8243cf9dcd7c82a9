#include <gtest/gtest.h>

#include <cmath>

#include "ops/attention_case.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using enum DType;
using enum Fp4Format;
using enum ScaleLayout;
using Ops = std::vector<Op>;
using Values = std::vector<double>;

constexpr IndexFormat kIndexFormats[] = {
    {Mxfp4, Public}, {Mxfp4, Preordered}, {Nvfp4, Public}, {Nvfp4, Preordered}};

/// Poisoned.
IndexVectors new_vectors(Stage& stage, const IndexFormat& format, int64_t rows, int64_t heads) {
  const ScalesShape shape = scales_shape(format, rows, heads);
  return {stage.out(Array::poison(U8, rows, heads * kIndexBytes)),
          stage.out(Array::poison(U8, shape.rows, shape.cols))};
}

/// A pool's blocks as IndexPages::joined has them, with 16 bytes of padding after each.
Array joined_blocks(const Array& codes, const Array& scales) {
  const int64_t blocks = codes.rows / kBlockTokens, code_bytes = kBlockTokens * kIndexBytes;
  const int64_t scale_bytes = std::ssize(scales.values) / blocks;
  return Array::of(U8, blocks, code_bytes + scale_bytes + 16, [&](int64_t block, int64_t at) {
    if (at < code_bytes) return codes.values[block * code_bytes + at];
    return at < code_bytes + scale_bytes ? scales.values[block * scale_bytes + at - code_bytes]
                                         : 255;
  });
}

Tensor without_padding(const Tensor& blocks) { return blocks.slice_cols(0, blocks.cols - 16); }

struct ScoresCase {
  std::vector<Span> sequences;
  int heads = 6;
  int key_heads = 2;
  bool causal = true;
  std::vector<int32_t> offsets;
  int padding = 0;
  int blocks = 0;  ///< 0: one more than the longest sequence needs
  bool bad_pages = false;
  bool fp8 = false;
  bool joined = false;
};

/// A case's operands. Its pages are those of a Batch, so they are shuffled, and NaN where unused.
class ScoredBatch {
 public:
  ScoredBatch(const ScoresCase& test, const IndexFormat& format)
      : test_(test),
        format_(format),
        batch_({.sequences = test.sequences,
                .heads = 1,
                .kv_heads = test.key_heads,
                .size = 1,
                .page_tokens = kBlockTokens,
                .padding = test.padding,
                .bad_pages = test.bad_pages}) {
    Random random(test.heads);
    const auto fill = [&](Array& codes, Array& scales, const Array& like, int64_t heads) {
      codes = Array::random(random, U8, like.rows, heads * kIndexBytes, 0, 256);
      scales = Array::of(U8, like.rows, heads * scales_per_vector(format.elements),
                         [&](int64_t row, int64_t) -> uint64_t {
                           if (std::isnan(like.at(row, 0))) return 0xFF;
                           if (format.elements == Mxfp4) return 122 + random() % 11;
                           return random() % 89 + random() % 2 * 0x80;
                         });
    };
    fill(q_codes_, q_scales_, batch_.q, test.heads);
    fill(k_codes_, k_scales_, batch_.keys, 1);
    if (!test.fp8) return;
    q_codes_ = Array::of(U8, batch_.q.rows, test.heads * kIndexSize,
                         [&](int64_t, int64_t) { return random() % 0x7F + random() % 2 * 0x80; });
  }

  BlockScores stage_on(Stage& stage, const Tolerance& tolerance = {}) const {
    const int64_t blocks = test_.blocks > 0 ? test_.blocks : batch_.table.cols - 1;
    return {
        .q = {stage.in(q_codes_), test_.fp8 ? Tensor() : stage.in(laid_out(q_scales_)), test_.fp8},
        .index = pool(stage),
        .format = format_,
        .query_starts = stage.in(batch_.starts),
        .ragged = ragged_pages(stage, batch_.table, batch_.lengths),
        .y = stage.out(Array::poison(F32, test_.heads * blocks, q_codes_.rows), Placing::Misaligned,
                       tolerance),
        .causal = test_.causal,
        .query_offsets = stage.in(Array::indices(test_.offsets)),
        .valid = stage.out(Array::poison(I32, 1, q_codes_.rows))};
  }

  /// Each score's largest Σ |q · k|, which is what it would be if nothing had a sign.
  Array magnitudes() const {
    ScoredBatch positive = *this;
    const auto clear = [](Array& bytes, int mask) {
      for (double& byte : bytes.values) byte = static_cast<int>(byte) & mask;
    };
    clear(positive.q_codes_, test_.fp8 ? 0x7F : 0x77);
    clear(positive.k_codes_, 0x77);
    clear(positive.q_scales_, format_.elements == Nvfp4 ? 0x7F : 0xFF);
    clear(positive.k_scales_, format_.elements == Nvfp4 ? 0x7F : 0xFF);
    Stage stage(reference_device());
    const BlockScores op = positive.stage_on(stage);
    reference_device().run(op);
    return stage.read(op.y);
  }

 private:
  Array laid_out(const Array& scales) const {
    if (format_.layout == Public) return scales;
    Stage host(reference_device());
    const int64_t heads = scales.cols / scales_per_vector(format_.elements);
    const Tensor tiles = new_vectors(host, format_, scales.rows, heads).scales;
    reference_device().run(ReorderScales{host.in(scales), tiles, format_});
    return host.read(tiles);
  }

  /// The reference always gets the codes and scales apart.
  IndexPages pool(Stage& stage) const {
    const Array scales = laid_out(k_scales_);
    if (!test_.joined || &stage.device() == &reference_device())
      return {{stage.in(k_codes_), stage.in(scales)}, test_.key_heads};
    return {{}, test_.key_heads, without_padding(stage.in(joined_blocks(k_codes_, scales)))};
  }

  ScoresCase test_;
  IndexFormat format_;
  Batch batch_;
  Array q_codes_, q_scales_, k_codes_, k_scales_;
};

class IndexerOp : public OnEveryDevice {
 protected:
  void expect_scores(const ScoresCase& test) const {
    for (const IndexFormat& format : kIndexFormats) {
      SCOPED_TRACE(name_of(format.layout));
      const ScoredBatch scoring(test, format);
      const Array magnitudes = scoring.magnitudes();
      // Only the additions of at most eight groups round.
      const auto tolerance = [&](int64_t row, int64_t m) {
        return 0x1p-21 * magnitudes.at(row, m);
      };
      expect_matches_reference(
          device(), [&](Stage& stage) -> Ops { return {scoring.stage_on(stage, tolerance)}; });
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, IndexerOp, testing::ValuesIn(list_devices()), device_name);

const std::vector<Span> kMixed = {{1, 128}, {20, 20}, {0, 9}, {7, 260}, {2, 0}, {9, 4}, {1, 129}};

TEST_P(IndexerOp, ScoresOfARaggedBatch) {
  expect_scores({.sequences = kMixed, .padding = 3});
  expect_scores({.sequences = kMixed, .heads = 1, .key_heads = 1, .causal = false});
}

TEST_P(IndexerOp, ScoresAcrossTilesAndTasks) {
  expect_scores({.sequences = {{9, 130}, {8, 70}}, .heads = 32, .key_heads = 1});
  expect_scores({.sequences = {{1, 2400}, {2, 1025}}, .heads = 4});
  expect_scores({.sequences = {{2, 3}}, .heads = 400, .key_heads = 1});
}

TEST_P(IndexerOp, ScoresOfFewAndManyQueries) {
  for (const int queries : {1, 5, 12, 24, 60}) {
    expect_scores({.sequences = {{queries, 1170}, {queries, 530}}, .heads = 5, .key_heads = 1});
  }
}

TEST_P(IndexerOp, ScoresOfFp8QueriesAndJoinedPages) {
  expect_scores({.sequences = kMixed, .padding = 3, .fp8 = true});
  expect_scores({.sequences = kMixed, .bad_pages = true, .joined = true});
  for (const int queries : {1, 12, 60}) {
    expect_scores(
        {.sequences = {{queries, 650}}, .heads = 4, .key_heads = 1, .fp8 = true, .joined = true});
  }
}

TEST_P(IndexerOp, ScoresOfMoreTilesThanRunAtOnce) {
  expect_scores({.sequences = std::vector<Span>(700, {2, 3}), .heads = 2, .padding = 1});
}

TEST_P(IndexerOp, ScoresWithWildIndices) {
  expect_scores({.sequences = kMixed, .offsets = {kLargestIndex, -5, 0, 125, 3, INT32_MIN, 0}});
  expect_scores({.sequences = {{3, 700}, {2, -40}, {2, 300}}, .bad_pages = true});
  expect_scores({.sequences = {{3, 700}}, .blocks = 2});
}

TEST_P(IndexerOp, WildTotalsStayWithinTheOperands) {
  const ScoredBatch scoring({.sequences = {{3, 200}, {2, 100}}}, {});
  const std::vector<int32_t> totals[] = {
      {0, kLargestIndex, kLargestIndex}, {INT32_MIN, 3, kLargestIndex}, {5, 2, -9}};
  for (const std::vector<int32_t>& wild : totals) {
    for (const auto operand : {&RaggedPages::key_starts, &RaggedPages::page_starts}) {
      expect_matches_reference(device(), [&](Stage& stage) -> Ops {
        BlockScores op = scoring.stage_on(stage, [](int64_t, int64_t) { return INFINITY; });
        op.ragged.*operand = stage.in(Array::indices(wild));
        // Only the last page of a sequence has NaN scales, which give unspecified scores.
        stage.write(op.index.keys.scales, Array::of(U8, op.index.keys.scales.rows, 8,
                                                    [](int64_t, int64_t) { return 0x38; }));
        return {op};
      });
    }
    Stage stage(device());
    BlockScores op = scoring.stage_on(stage);
    op.query_starts = stage.in(Array::indices(wild));
    device().run(op);
    EXPECT_TRUE(
        std::ranges::none_of(stage.read(op.y).values, [](double y) { return std::isnan(y); }));
  }
}

TEST_P(IndexerOp, AHugeScaleMayMeetATinyOne) {
  Stage stage(device());
  const auto all = [&](int64_t rows, int64_t cols, int byte) {
    return stage.in(Array::of(U8, rows, cols, [=](int64_t, int64_t) { return byte; }));
  };
  const Tensor one = stage.in(Array::indices({0, 1}));
  for (const auto& [query, key] : {std::pair(254, 0), {0, 254}, {253, 1}}) {
    const BlockScores op = {.q = {all(1, 64, 0x77), all(1, 4, query)},
                            .index = {{all(128, 64, 0xFF), all(128, 4, key)}},
                            .format = {Mxfp4},
                            .query_starts = one,
                            .ragged = {one, one, stage.in(Array::indices({0}))},
                            .y = stage.out(Array::poison(F32, 2, 1))};
    device().run(op);
    EXPECT_EQ(stage.read(op.y).values, (Values{-36 * 128, -INFINITY}));
  }
}

TEST_P(IndexerOp, EveryScaleOfMxfp4IsExact) {
  // Block j has keys of scale j, and query j has the inverse. Each byte gives 6 · 6 - 1 · 0.5.
  constexpr int kScales = 255;
  Stage stage(device());
  const auto bytes = [&](int64_t rows, int64_t cols, const auto& of_row) {
    return stage.in(Array::of(U8, rows, cols, [&](int64_t row, int64_t) { return of_row(row); }));
  };
  std::vector<int32_t> pages(kScales);
  std::iota(pages.begin(), pages.end(), 0);
  const auto totals = [&](int all) { return stage.in(Array::indices({0, all})); };
  const BlockScores op = {
      .q = {bytes(kScales, 64, [](int64_t) { return 0x7A; }),
            bytes(kScales, 4, [](int64_t m) { return 254 - m; })},
      .index = {{bytes(kScales * 128, 64, [](int64_t) { return 0x71; }),
                 bytes(kScales * 128, 4, [](int64_t row) { return row / 128; })}},
      .format = {Mxfp4},
      .query_starts = totals(kScales),
      .ragged = {totals(kScales * 128), totals(kScales), stage.in(Array::indices(pages))},
      .y = stage.out(Array::poison(F32, kScales, kScales))};
  device().run(op);
  const Array y = stage.read(op.y);
  for (int j = 0; j < kScales; ++j) {
    for (int m = std::max(j - 90, 0); m < std::min(j + 90, kScales); ++m) {
      ASSERT_EQ(y.at(j, m), std::ldexp(64 * 35.5, j - m)) << "block " << j << ", query " << m;
    }
  }
}

TEST_P(IndexerOp, NoKeysAtAll) {
  Stage stage(device());
  const Tensor none = stage.in(Array::indices({0, 0}));
  const BlockScores op = {.q = new_vectors(stage, {}, 2, 1),
                          .index = {{{nullptr, U8, 0, 64}, {nullptr, U8, 0, 8}}},
                          .query_starts = stage.in(Array::indices({0, 2})),
                          .ragged = {none, none, {nullptr, I32, 1, 0}},
                          .y = {nullptr, F32, 0, 2},
                          .valid = stage.out(Array::poison(I32, 1, 2))};
  const TopBlocks top = {op.y, 1, op.valid, 0, 1, stage.out({I32, 2, 1, {7, 7}})};
  device().record({op, top}).run();
  EXPECT_EQ(stage.read(op.valid).values, (Values{0, 0}));
  EXPECT_EQ(stage.read(top.y).values, (Values{-1, -1}));
}

TEST_P(IndexerOp, QuantisesSumsOfShortHeadsByHand) {
  Stage stage(device());
  const IndexQuantize op = {.x = stage.in({F16, 1, 8, {10, 1, -3, 0, 2, 4, -4, -0.25}}),
                            .y = new_vectors(stage, {}, 1, 1),
                            .tensor_scale = 4,
                            .summed = 2};
  device().run(op);
  // The step is 2, so the sums are 6, 2.5, -3.5 and -0.125 steps.
  Values codes(kIndexBytes);
  codes[0] = 0x47;
  codes[1] = 0x8E;
  EXPECT_EQ(stage.read(op.y.codes).values, codes);
  EXPECT_EQ(stage.read(op.y.scales).values, (Values{0x30, 0, 0, 0, 0, 0, 0, 0}));
}

TEST_P(IndexerOp, QuantisesEachPartOfAWideHead) {
  Stage stage(device());
  // Two sums of two heads, each in two parts of one element.
  const IndexQuantize op = {.x = stage.in({F32, 1, 8, {1, 2, 5, 10, 20, 40, 4, 8}}),
                            .y = new_vectors(stage, {}, 1, 4),
                            .summed = 2,
                            .parts = 2};
  device().run(op);
  // The sums are 6, 12, 24 and 48, and each is six steps.
  for (int vector = 0; vector < 4; ++vector) {
    EXPECT_EQ(stage.read(op.y.codes).values[vector * kIndexBytes], 7);
    EXPECT_EQ(stage.read(op.y.scales).values[vector * 8], 0x38 + 8 * vector);
  }
}

TEST_P(IndexerOp, QuantisesIntoEitherLayout) {
  Random random(1);
  for (const Fp4Format elements : {Mxfp4, Nvfp4}) {
    for (const int rows : {1, 128, 131}) {
      const Array x = Array::random(random, kFloatTypes[rows % 3], rows, 3 * 2 * 100, -50, 50);
      const auto quantize = [&](Stage& stage, ScaleLayout layout) {
        return IndexQuantize{stage.in(x, kPlacings[rows % 3]),
                             new_vectors(stage, {elements, layout}, rows, 3),
                             {elements, layout},
                             1,
                             2};
      };
      expect_matches_reference(device(), [&](Stage& stage) -> Ops {
        return {quantize(stage, Public), quantize(stage, Preordered)};
      });
      Stage stage(device());
      const IndexQuantize plain = quantize(stage, Public);
      const IndexQuantize tiled = quantize(stage, Preordered);
      const Tensor reordered = new_vectors(stage, tiled.format, rows, 3).scales;
      device().record({plain, tiled, ReorderScales{plain.y.scales, reordered, tiled.format}}).run();
      EXPECT_EQ(stage.read(tiled.y.scales).values, stage.read(reordered).values);
    }
  }
}

TEST_P(IndexerOp, AppendingEqualsQuantisingThePool) {
  Random random(2);
  const std::vector<int32_t> slots = {255, -1, 0, 256, 130, kLargestIndex, 97, INT32_MIN};
  const Array k = Array::random(random, F32, std::ssize(slots), 2 * kIndexSize);
  Array pool = Array::of(F32, 4 * kBlockTokens, kIndexSize, [](int64_t, int64_t) { return 0; });
  const Array zeros = pool;
  for (const int m : {0, 2, 4, 6}) {
    for (int col = 0; col < k.cols; ++col) {
      pool.at((slots[m] / 128 * 2 + col / 128) * 128 + slots[m] % 128, col % 128) = k.at(m, col);
    }
  }
  for (const IndexFormat& format : kIndexFormats) {
    const float scale = format.elements == Nvfp4 ? 0.01F : 1;
    Stage stage(device());
    const auto quantized = [&](const Array& x) {
      const IndexVectors y = new_vectors(stage, format, x.rows, 1);
      device().run(IndexQuantize{stage.in(x), y, format, scale});
      return y;
    };
    const IndexVectors index = quantized(zeros);
    const IndexVectors expected = quantized(pool);
    const auto blocks_of = [&](const IndexVectors& all) {
      return joined_blocks(stage.read(all.codes), stage.read(all.scales));
    };
    const Tensor joined = stage.out(blocks_of(index));
    device().run(IndexAppend{stage.in(k),
                             stage.in(Array::indices(slots)),
                             {{}, 2, without_padding(joined)},
                             format,
                             scale});
    EXPECT_EQ(stage.read(joined).values, blocks_of(expected).values);
    device().run(IndexAppend{stage.in(k, Placing::Misaligned),
                             stage.in(Array::indices(slots)),
                             {index, 2},
                             format,
                             scale});
    EXPECT_EQ(stage.read(index.codes).values, stage.read(expected.codes).values);
    EXPECT_EQ(stage.read(index.scales).values, stage.read(expected.scales).values);
  }
}

#define EXPECT_REFUSED(change, cause) \
  EXPECT_TRUE(refuses(                \
      [&, op = valid]() mutable {     \
        change;                       \
        verify(op);                   \
      },                              \
      cause))

void verify(const Op& op) { reference_device().describe(op); }
void verify(const HostBatch& batch) { check_batch(batch); }

TEST(IndexerChecks, BlockScores) {
  Stage stage(reference_device());
  const BlockScores valid =
      ScoredBatch({.sequences = {{3, 9}, {1, 1}}, .offsets = {0, 0}}, {}).stage_on(stage);
  EXPECT_REFUSED(op.format.elements = Fp4Format{2}, "block_scores: unknown FP4 format 2");
  EXPECT_REFUSED(op.format.layout = ScaleLayout{7}, "unknown scale layout 7");
  EXPECT_REFUSED(op.format.elements = Mxfp4, "q.scales must be [4, 24], not [4, 48]");
  EXPECT_REFUSED(op.format.layout = Preordered, "q.scales must be [6, 1024], not [4, 48]");
  EXPECT_REFUSED(op.q.scales.type = F16, "q.scales must be u8, not f16");
  EXPECT_REFUSED(op.q.codes.cols = 96, "q.codes has 96 columns");
  EXPECT_REFUSED(op.q.codes.stride = 400, "q.codes must be contiguous");
  EXPECT_REFUSED(op.q.codes.offset = 8, "is not aligned to 16 bytes");
  EXPECT_REFUSED(op.index.keys.scales.stride = 12, "index.keys.scales must be contiguous");
  EXPECT_REFUSED(op.index.keys.codes.cols = 32, "an index key must have 64 bytes, not 32");
  EXPECT_REFUSED(op.index.keys.codes.rows = 128, "no whole pages of 2 heads and 128 tokens");
  EXPECT_REFUSED((op.q = new_vectors(stage, {}, 4, 3)), "3 query heads are not a multiple of 2");
  EXPECT_REFUSED(op.ragged.key_starts.cols = 2, "ragged.key_starts must be [1, 3], not [1, 2]");
  EXPECT_REFUSED(op.ragged.page_starts.cols = 2, "ragged.page_starts must be [1, 3]");
  EXPECT_REFUSED(op.q.fp8 = true, "FP8 queries take no q.scales");
  EXPECT_REFUSED(op.index.keys.fp8 = true, "index.keys.codes cannot be FP8");
  const Tensor blocks = stage.in(Array::poison(U8, 3, 128 * 72 + 8));
  const auto joined = [&](int64_t rows, int64_t cols) {
    return IndexPages{{}, 2, blocks.slice_rows(0, rows).slice_cols(0, cols)};
  };
  EXPECT_REFUSED(op.index.joined = blocks, "index.keys and index.joined exclude each other");
  EXPECT_REFUSED(op.index = joined(2, 128 * 68), "index.joined must be [2, 9216], not [2, 8704]");
  EXPECT_REFUSED(op.index = joined(2, 128 * 72), "a stride of 9224 is not aligned to 16 bytes");
  EXPECT_REFUSED(op.index = joined(1, 128 * 72), "1 rows, which are no whole pages of 2 heads");
  EXPECT_REFUSED(op.causal = false, "query_offsets needs causal");
  EXPECT_REFUSED(op.query_offsets.cols = 1, "query_offsets must be [1, 2], not [1, 1]");
  EXPECT_REFUSED(op.y.rows = 7, "y has 7 rows, which is not a multiple of 6 heads");
  EXPECT_TRUE(refuses([] { parse_fp4_format("fp4"); }, "'fp4': choose mxfp4 or nvfp4"));
  EXPECT_TRUE(refuses([] { parse_scale_layout("mma"); }, "choose public or preordered_mma"));
}

TEST(IndexerChecks, Quantisers) {
  Stage stage(reference_device());
  const IndexQuantize valid = {stage.in(Array::poison(F32, 2, 258)), new_vectors(stage, {}, 2, 3)};
  EXPECT_REFUSED(op.summed = 0, "index_quantize: summed must be positive, not 0");
  EXPECT_REFUSED(op.summed = 5, "x has 258 columns, which is not a positive multiple of 15");
  EXPECT_REFUSED((op.y = new_vectors(stage, {}, 2, 2)), "head size must be 1 to 128, not 129");
  EXPECT_REFUSED(op.tensor_scale = 0, "tensor_scale must be finite and positive, not 0");
  const Tensor scales = valid.y.scales;
  EXPECT_TRUE(refuses(
      [&] {
        verify(IndexQuantize{valid.x, new_vectors(stage, {Mxfp4}, 2, 3), {Mxfp4}, 2});
      },
      "mxfp4 takes no tensor_scale"));
  EXPECT_TRUE(refuses(
      [&] {
        verify(ReorderScales{scales, scales, {Nvfp4, Preordered}});
      },
      "reorder_scales: y must be [3, 1024], not [2, 24]"));
}

TEST(IndexerChecks, ABatchOnTheHost) {
  using List = std::vector<int32_t>;
  const List queries = {0, 2, 5}, keys = {0, 129, 129}, entries = {0, 2, 3}, pages = {3, 0, -1};
  const HostBatch valid = {queries, keys, entries, pages, 5, 4, 3, 129};
  verify(valid);
  const List falling = {0, 2, 1}, late = {1, 2, 3}, few = {0, 1, 3};
  EXPECT_REFUSED(op.key_starts = falling, "key_starts decreases from 2 to 1 in sequence 1");
  EXPECT_REFUSED(op.query_starts = late, "query_starts must start at 0, not 1");
  EXPECT_REFUSED(op.page_starts = op.page_starts.first(2), "page_starts has 2 totals");
  EXPECT_REFUSED(op.queries = 4, "query_starts ends at 5, but q has 4 rows");
  EXPECT_REFUSED(op.pages = op.pages.first(2), "page_starts ends at 3, but pages has 2 entries");
  EXPECT_REFUSED(op.most_queries = 2, "sequence 1 has 3 queries, above the bound of 2");
  EXPECT_REFUSED(op.most_keys = 128, "sequence 0 has 129 keys, above the bound of 128");
  EXPECT_REFUSED(op.page_starts = few, "sequence 0 has 1 pages, but its 129 keys need 2");
  EXPECT_REFUSED(op.pool_pages = 3, "sequence 0 names page 3, outside the pool of 3");
}

}  // namespace
}  // namespace packdot
