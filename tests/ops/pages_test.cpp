// The ops on compressed pages.
#include <gtest/gtest.h>

#include <string>

#include "formats/kv/decode.h"
#include "ops/attention_case.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;
using Ops = std::vector<Op>;

/// Every decoder, at both vector widths, and groups that fit no vector.
const std::vector<std::string> kValueFormats = {"f16",
                                                "f32",
                                                "int8",
                                                "affine2",
                                                "affine3",
                                                "affine4",
                                                "affine8",
                                                "affine2:g64:symmetric",
                                                "affine3:g64:token-major",
                                                "affine4:g128",
                                                "affine8:g64:symmetric",
                                                "affine3:g20",
                                                "affine4:g16:token-major",
                                                "affine4:g64:per-channel",
                                                "affine3:per-channel",
                                                "affine2:g7:per-channel:symmetric",
                                                "lut2",
                                                "lut3:s3",
                                                "lut4",
                                                "lut2:g64:s5:token-major",
                                                "lut3:g64",
                                                "lut4:g64:s2",
                                                "turbo3",
                                                "turbo3:g64",
                                                "turbo3:g8"};
const std::vector<std::string> kKeyOnlyFormats = {"sketch", "sketch:g20:r3:s3", "project",
                                                  "project:dct:r5", "project:svd:g64:r16"};

struct RunCase {
  int pages, tokens, size, queries;
  DType type = F32;
  Placing placing = Packed;
};
constexpr RunCase kRuns[] = {{3, 64, 128, 2},
                             {1, 1, 64, 1, BF16, Strided},
                             {5, 37, 96, 7},
                             {2, 150, 320, 3, F16, Misaligned},
                             {4, 16, 7, 35, F32, Strided}};

PageRun stage_run(Stage& stage, const PageShape& shape, const Array& pages) {
  const Tensor all = stage.in(pages);
  PageRun run = {shape};
  // Backwards, since the pages of a run may lie anywhere.
  for (int64_t page = pages.rows - 1; page >= 0; --page)
    run.pages.push_back(all.slice_rows(page, 1));
  return run;
}

/// For a sum of `terms` products of values within ±1, or ±2 before their bias is added.
Tolerance sum_of(int terms) {
  return [=](int64_t, int64_t) { return kSigmas * 0x1p-22 * terms; };
}

PACKDOT_DEVICE_SUITE_OF(PagesOp, OnDevicesWithPackedPages);

TEST_P(PagesOp, Score) {
  Random random(1);
  for (const auto& names : {kValueFormats, kKeyOnlyFormats}) {
    for (const std::string& name : names) {
      for (const RunCase& test : kRuns) {
        SCOPED_TRACE(fmt::format("{}, {} by {}", name, test.tokens, test.size));
        const PageShape shape = {parse_page_format(name), test.tokens, test.size};
        const Array pages = random_pages(random, shape, test.pages);
        const Array q = Array::random(random, test.type, test.queries, test.size);
        const Array y = Array::poison(test.type, test.queries, test.pages * test.tokens);
        expect_matches_reference(device(), [&](Stage& stage) -> Ops {
          return {ScorePages{stage.in(q, test.placing), stage_run(stage, shape, pages),
                             stage.out(y, test.placing, sum_of(test.size))}};
        });
      }
    }
  }
}

TEST_P(PagesOp, ScoreWithASharedBasis) {
  Random random(2);
  const PageShape shape = {parse_page_format("project:svd-shared:r5"), 9, 70};
  // Coefficients and means are all halves, and these bytes make ones below 1.
  const Array pages = Array::random(random, U8, 3, page_bytes(shape), 0x20, 0x3B);
  const Array basis = Array::random(random, F16, 3 * 5, 32);
  const Array q = Array::random(random, F32, 4, 70);
  expect_matches_reference(device(), [&](Stage& stage) -> Ops {
    PageRun run = stage_run(stage, shape, pages);
    run.basis = stage.in(basis);
    return {
        ScorePages{stage.in(q), run, stage.out(Array::poison(F32, 4, 27), Packed, sum_of(350))}};
  });
}

TEST_P(PagesOp, Mix) {
  Random random(3);
  for (const std::string& name : kValueFormats) {
    for (const RunCase& test : kRuns) {
      SCOPED_TRACE(fmt::format("{}, {} by {}", name, test.tokens, test.size));
      const PageShape shape = {parse_page_format(name), test.tokens, test.size};
      const Array pages = random_pages(random, shape, test.pages);
      const int tokens = test.pages * test.tokens;
      const Array weights = Array::random(random, test.type, test.queries, tokens);
      const bool adds = test.pages % 2 == 1;
      const Array y = adds ? Array::random(random, test.type, test.queries, test.size)
                           : Array::poison(test.type, test.queries, test.size);
      expect_matches_reference(device(), [&](Stage& stage) -> Ops {
        const Tensor out = stage.out(y, test.placing, sum_of(tokens + 1));
        return {MixPages{stage.in(weights, test.placing), stage_run(stage, shape, pages), out,
                         adds ? out : Tensor()}};
      });
    }
  }
}

TEST_P(PagesOp, CompressWritesTheListedPagesAlone) {
  constexpr int kHeads = 2, kTokens = 16, kSize = 40, kPages = 4;
  Random random(4);
  const Array keys = Array::random(random, F16, kPages * kHeads * kTokens, kSize, -30, 30);
  const Array values = Array::random(random, F16, keys.rows, kSize);
  const PageShape key_shape = {parse_page_format("affine8:per-channel"), kTokens, kSize};
  const PageShape value_shape = {parse_page_format("affine8"), kTokens, kSize};
  Stage stage(device());
  const auto pool = [&](DType type, int64_t cols) {
    return stage.out(Array::poison(type, 3 * kHeads, cols), Strided);
  };
  const KvCompress op = {{stage.in(keys), stage.in(values), kHeads, kTokens},
                         {pool(U8, page_bytes(key_shape)), pool(U8, page_bytes(value_shape)),
                          key_shape.format, value_shape.format, pool(F16, 2 * kSize)},
                         stage.in(Array::indices({3, -1, kPages, 0, 0, 1})),
                         stage.in(Array::indices({0, 1, 1, 3, -1, 2}))};
  device().run(op);
  stage.expect_like(stage);

  const Array bounds = stage.read(op.packed.bounds);
  for (const auto& [from, to, shape, step] :
       {std::tuple(&keys, op.packed.keys, key_shape, 60.0 / 255),
        {&values, op.packed.values, value_shape, 2.0 / 255}}) {
    const Array pages = stage.read(to);
    for (int row = 0; row < pages.rows; ++row) {
      std::vector<std::byte> bytes;
      for (int i = 0; i < pages.cols; ++i)
        bytes.push_back(std::byte(static_cast<int>(pages.at(row, i))));
      if (row / kHeads == 1) {
        EXPECT_EQ(std::ranges::count(bytes, std::byte{0xFF}), pages.cols);
        EXPECT_TRUE(std::isnan(bounds.at(row, 0)));
        continue;
      }
      std::vector<float> decoded(kTokens * kSize);
      kv::decode_page({kv::PageLayout(shape), bytes.data()}, decoded);
      const int first = ((row < kHeads ? 3 : 1) * kHeads + row % kHeads) * kTokens;
      for (int d = 0; d < kSize; ++d) {
        std::vector<double> channel;
        for (int t = 0; t < kTokens; ++t) {
          channel.push_back(from->at(first + t, d));
          // Half a step, and the rounding of the scale and the bias.
          ASSERT_NEAR(decoded[t * kSize + d], channel.back(), 0.7 * step);
        }
        if (from != &keys) continue;
        EXPECT_EQ(bounds.at(row, d), std::ranges::min(channel));
        EXPECT_EQ(bounds.at(row, kSize + d), std::ranges::max(channel));
      }
    }
  }
}

TEST_P(PagesOp, AttentionInEveryFormat) {
  const size_t count = kValueFormats.size();
  for (size_t i = 0; i < count + kKeyOnlyFormats.size(); ++i) {
    expect_attention(device(),
                     {.sequences = kRagged,
                      .size = i % 2 == 0 ? 128 : 64,
                      .key_format = i < count ? kValueFormats[i] : kKeyOnlyFormats[i - count],
                      .value_format = kValueFormats[(i + 10) % count]});
  }
}

TEST_P(PagesOp, AttentionWindowsAndShapes) {
  const std::vector<AttentionCase> cases = {
      {.heads = 3, .kv_heads = 1, .size = 80, .page_tokens = 16, .exact_pages = 1},
      {.heads = 7, .kv_heads = 1, .size = 7, .page_tokens = 16, .padding = 3, .exact_pages = 2},
      {.heads = 2, .size = 256, .page_tokens = 128, .in = BF16, .out = F16, .placing = Misaligned},
      {.heads = 40, .kv_heads = 1, .page_tokens = 32, .lse = false, .exact_pages = kLargestIndex},
      {.page_tokens = 16, .causal = false, .exact_pages = 1},
      {.page_tokens = 16, .q_size = 150, .bad_pages = true}};
  for (AttentionCase test : cases) {
    test.key_format = "affine4:g64:per-channel";
    test.value_format = "turbo3";
    for (const auto& sequences : {kDecode, kRagged, {{70, 150}, {9, 3}}, {{1, 2500}}}) {
      test.sequences = sequences;
      expect_attention(device(), test);
    }
  }
}

TEST_P(PagesOp, AttentionToSelectedPages) {
  for (const char* format : {"", "affine4"}) {
    for (const int selected : {1, 5, 40}) {
      for (const auto& sequences : {kDecode, kRagged, {{1, 900}}}) {
        expect_attention(device(), {.sequences = sequences,
                                    .heads = 6,
                                    .page_tokens = 16,
                                    .placing = Strided,
                                    .key_format = format,
                                    .selected = selected});
      }
    }
  }
}

/// Only the two pages in use are touched, so the pool costs address space alone.
TEST_P(PagesOp, PoolsBeyondFourGigabytes) {
  const Batch batch({.sequences = {{1, 128}}, .kv_heads = 1, .key_format = "affine4"});
  const Bounds bounds(batch, Precision::of(device()));
  Stage expected(reference_device());
  Stage actual(device());
  const Attention near = batch.stage_on(expected, {}, {});
  Attention far = batch.stage_on(actual, bounds.y(), bounds.lse());
  const Array table = Array::indices({2, 1, -1, -1});
  expected.write(near.packed_table, table);
  actual.write(far.packed_table, table);
  constexpr int64_t kStride = (int64_t{1} << 31) + 64;
  const Buffer memory = device().allocate(U8, 3, kStride);
  for (Tensor* pool : {&far.packed.keys, &far.packed.values}) {
    const Tensor moved =
        memory.tensor().slice_cols(pool == &far.packed.keys ? 0 : pool->cols, pool->cols);
    std::vector<std::byte> page(pool->cols);
    for (const int row : {1, 2}) {
      device().download(pool->slice_rows(row, 1), page);
      device().upload(moved.slice_rows(row, 1), page);
    }
    *pool = moved;
  }
  reference_device().run(near);
  device().run(far);
  actual.expect_like(expected);
}

TEST_P(PagesOp, RefusalsNameTheCause) {
  const Batch batch({.sequences = kDecode, .key_format = "affine4", .selected = 2});
  Stage stage(device());
  const Attention good = batch.stage_on(stage, {}, {});
  const auto before = stage.snapshot();
  const auto expect_refused = [&](auto op, const auto& change, const std::string& message) {
    change(op);
    EXPECT_TRUE(refuses([&] { device().run(op); }, message));
  };
  expect_refused(
      good, [](auto& op) { op.packed.values = {}; }, "packed.values is missing");
  expect_refused(
      good, [](auto& op) { op.packed_table = {}; }, "packed_table is missing");
  expect_refused(
      good, [](auto& op) { op.packed.key_format.bits = 5; }, "attention: an affine page has");
  expect_refused(
      good, [](auto& op) { op.packed.key_format.bits = 2; }, "packed.keys must be [");
  expect_refused(
      good, [](auto& op) { op.packed.value_format.mode = PageMode::Sketch; }, "hold only keys");
  expect_refused(
      good, [](auto& op) { op.packed.key_format = parse_page_format("m4:svd-shared"); },
      "cannot share a basis");
  expect_refused(
      good, [](auto& op) { op.packed.keys.offset += 2; }, "not aligned to 4 bytes");
  expect_refused(
      good, [](auto& op) { op.exact_pages = -1; }, "exact_pages must be at least 0, not -1");
  expect_refused(
      good, [](auto& op) { op.selected.cols = 3; }, "selected has 3 columns");

  const ScorePages score = {good.q.slice_cols(0, 64),
                            {{batch.key_format, 64, 64}, {good.packed.keys.slice_rows(0, 1)}},
                            good.y.slice_cols(0, 64)};
  expect_refused(
      score, [](auto& op) { op.keys.pages.clear(); }, "score_pages: there are no pages");
  expect_refused(
      score, [](auto& op) { op.keys.pages[0].cols -= 16; }, "a page must be [1, 2560]");
  expect_refused(
      score, [](auto& op) { op.q.cols = 63; }, "q must be [4, 64]");
  expect_refused(
      score, [](auto& op) { op.keys.basis = op.q; }, "only svd_shared pages take a basis");
  expect_refused(
      score,
      [](auto& op) {
        op.y = {op.keys.pages[0].memory, F32, 4, 64};
      },
      "y overlaps a page");
  expect_refused(
      MixPages{score.q, score.keys, score.y}, [](auto& op) { op.weights.cols = 9; },
      "weights must be [4, 64]");
  EXPECT_TRUE(stage.snapshot() == before);
}

}  // namespace
}  // namespace packdot
