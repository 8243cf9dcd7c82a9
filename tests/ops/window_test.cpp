// Attention through a sliding window.
#include <gtest/gtest.h>

#include "ops/attention_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(WindowOp);

TEST_P(WindowOp, AQuerySeesItsLastKeys) {
  Stage stage(device());
  // With q = 0, the result is the mean of the positions that are seen.
  const Tensor rows = stage.in(Array::of(DType::F16, 64, 64, [](int64_t t, int64_t) { return t; }));
  const Attention op = {
      .q = stage.in(Array::of(DType::F32, 40, 64, [](int64_t, int64_t) { return 0; })),
      .cache = {rows, rows},
      .page_table = stage.in(Array::indices({0})),
      .query_starts = stage.in(Array::indices({0, 40})),
      .lengths = stage.in(Array::indices({42})),
      .y = stage.out(Array::poison(DType::F32, 40, 64)),
      .window = 5};
  device().run(op);
  const Array y = stage.read(op.y);
  for (int t = 2; t < 42; ++t) EXPECT_NEAR(y.at(t - 2, 0), (std::max(t - 4, 0) + t) / 2.0, 1e-4);
}

TEST_P(WindowOp, PromptsAndDecoding) {
  const std::vector<AttentionCase> cases = {
      {.heads = 4, .kv_heads = 1, .size = 128},
      {.heads = 1, .kv_heads = 1, .page_tokens = 256, .padding = 3},
      {.heads = 9, .kv_heads = 1, .size = 20, .page_tokens = 16, .bad_pages = true},
      {.heads = 2, .kv_heads = 1, .size = 256, .ragged = true},
      {.heads = 4,
       .kv_heads = 1,
       .size = 128,
       .key_format = "affine4:g64:per-channel",
       .value_format = "affine4:g64"},
      {.heads = 1, .kv_heads = 1, .key_format = "turbo3", .exact_pages = 2},
      {.selected = 3, .block_pages = 2},
      {.cache_type = DType::U8, .coding = KvCoding::E4m3}};
  const std::vector<std::vector<Span>> batches = {
      {{1, 700}, {1, 64}, {1, 129}}, {{150, 460}, {70, 70}}, kRagged};
  int turn = 0;
  for (AttentionCase test : cases) {
    for (const auto& sequences : batches) {
      for (int i = 0; i < 2; ++i) {
        test.sequences = sequences;
        test.window = std::array{1, 128, 37, 200, 64, kLargestIndex, 65}[turn++ % 7];
        expect_attention(device(), test);
      }
    }
  }
}

}  // namespace
}  // namespace packdot
