// Scores and sums of compressed pages, and what the ops on such pages refuse.
#include <gtest/gtest.h>

#include <string>

#include "ops/attention_case.h"
#include "ops/page_formats.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;
using Ops = std::vector<Op>;

struct RunCase {
  int pages, tokens, size, queries;
  DType type = F32;
  Placing placing = Packed;
};
constexpr RunCase kRuns[] = {{3, 64, 128, 2},
                             {1, 1, 64, 1, BF16, Strided},
                             {5, 37, 96, 7},
                             {2, 150, 320, 3, F16, Misaligned},
                             {4, 16, 7, 35, F32, Strided},
                             {259, 2, 9, 2}};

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

PACKDOT_DEVICE_SUITE(PagesOp);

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
