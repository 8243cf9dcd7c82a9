// IndexScores, on the pages and queries of an attention case with one KV head.
#include <gtest/gtest.h>

#include "ops/attention_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(IndexScoresOp);

struct FloatIndexCase {
  AttentionCase batch;
  int pooled = 0;
  int keys = 896;  ///< y has room for the blocks of this many
};

Batch batch_of(AttentionCase test) {
  test.kv_heads = 1;
  test.page_tokens = kBlockTokens;
  return Batch(test);
}

IndexScores stage_scores(Stage& stage, const Batch& batch, int pooled, int64_t rows,
                         const Tolerance& bound) {
  return {stage.in(batch.q, batch.test.placing),
          stage.in(batch.keys),
          stage.in(batch.starts),
          ragged_pages(stage, batch.table, batch.lengths),
          pooled,
          stage.out(Array::poison(F32, rows, batch.q.rows), batch.test.placing, bound)};
}

void expect_index_scores(const Device& device, const FloatIndexCase& test) {
  const int size = test.batch.size;
  SCOPED_TRACE(fmt::format("{} heads of {}, pooled {}, {} queries first", test.batch.heads, size,
                           test.pooled, test.batch.sequences[0].queries));
  const Batch batch = batch_of(test.batch);
  const int blocks = test.keys / (test.pooled > 0 ? test.pooled : kBlockTokens);
  // Keys are within ±1, so a score is off by at most the noise of each element of q.
  const double noise = Precision::of(device).half_operands
                           ? rounding_noise(F16)
                           : rounding_noise(F32) * (8 + std::sqrt(size));
  const auto bound = [&](int64_t row, int64_t m) {
    const int64_t first = test.pooled > 0 ? 0 : row / blocks * size;
    const double* q = &batch.q.values[m * batch.q.cols + first];
    return kSigmas * noise *
           std::sqrt(std::inner_product(q, q + (test.pooled > 0 ? batch.q.cols : size), q, 0.0));
  };
  const auto build = [&](Stage& stage) -> std::vector<Op> {
    return {stage_scores(stage, batch, test.pooled,
                         test.pooled > 0 ? blocks : test.batch.heads * blocks, bound)};
  };
  expect_matches_reference(device, build, {test.batch.cuda_refusal, kNotOnWebGpu.webgpu});
}

void expect_index_scores(const Device& device, const std::vector<FloatIndexCase>& cases) {
  const std::vector<Span> decoding = {{1, 700}, {1, 1}, {1, 0}, {1, 128}, {1, 129}, {1, 64}};
  for (FloatIndexCase test : cases) {
    for (const auto& sequences : {decoding, {{37, 270}, {0, 20}, {20, 13}, {1, 135}}}) {
      test.batch.sequences = sequences;
      expect_index_scores(device, test);
    }
  }
}

TEST_P(IndexScoresOp, TheLargestOfEachBlock) {
  expect_index_scores(device(),
                      {{{.size = 128, .padding = 2}},
                       {{.heads = 3, .size = 256, .in = BF16, .bad_pages = true}},
                       {{.heads = 1, .size = 40, .in = F16, .placing = Misaligned}, 0, 256},
                       {{.heads = 2, .size = 136, .table_pages = 2}}});
}

TEST_P(IndexScoresOp, SumsOverHeadsForPooledKeys) {
  expect_index_scores(device(),
                      {{{.size = 128, .padding = 2}, 4},
                       {{.heads = 16, .size = 32, .placing = Strided, .bad_pages = true}, 8},
                       {{.heads = 8, .size = 256, .in = BF16}, 4, 204},
                       {{.heads = 2, .placing = Misaligned, .bad_pages = true}, 2},
                       {{.heads = 1, .size = 8, .table_pages = 2}, 1}});
}

TEST_P(IndexScoresOp, WhatCudaLacks) {
  expect_index_scores(device(),
                      {{{.size = 7, .cuda_refusal = "16-byte aligned"}},
                       {{.heads = 3, .cuda_refusal = "cuda sums 1, 2, 4, 8 or 16 heads"}, 4}});
}

/// The results are unspecified, so only guards and inputs are checked.
TEST_P(IndexScoresOp, WildIndicesStayInBounds) {
  if (!kNotOnWebGpu.of(device()).empty()) GTEST_SKIP() << "the other cases expect its refusal";
  const Batch batch = batch_of({.sequences = {{9, 200}, {9, 128}, {9, 64}}});
  for (const auto& wild : {std::vector{0, 1000, 2000, kLargestIndex},
                           {-5, 2, 1, 3},
                           {kLargestIndex, -kLargestIndex - 1, kLargestIndex, 0}}) {
    for (int which = 0; which < 6; ++which) {
      Stage stage(device());
      const IndexScores op = stage_scores(stage, batch, which / 3 * 4, 8, {});
      stage.write(
          std::array{op.query_starts, op.ragged.key_starts, op.ragged.page_starts}[which % 3],
          Array::indices(wild));
      device().run(op);
      stage.expect_like(stage);
    }
  }
}

}  // namespace
}  // namespace packdot
