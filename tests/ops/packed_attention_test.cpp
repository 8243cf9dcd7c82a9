// Attention on compressed and selected pages.
#include <gtest/gtest.h>

#include "ops/attention_case.h"
#include "ops/page_formats.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(PackedAttentionOp);

TEST_P(PackedAttentionOp, EveryFormat) {
  const size_t count = kValueFormats.size();
  for (size_t i = 0; i < count + kKeyOnlyFormats.size(); ++i) {
    expect_attention(device(),
                     {.sequences = kRagged,
                      .size = i % 2 == 0 ? 128 : 64,
                      .key_format = i < count ? kValueFormats[i] : kKeyOnlyFormats[i - count],
                      .value_format = kValueFormats[(i + 10) % count]});
  }
}

/// A GPU has decoders for these, at both head sizes, for a few queries and for many.
TEST_P(PackedAttentionOp, EveryDecoder) {
  const std::vector<std::string> values = {"affine2",
                                           "affine3",
                                           "affine4",
                                           "affine8",
                                           "int8",
                                           "f16",
                                           "lut2",
                                           "lut3",
                                           "lut4",
                                           "turbo3",
                                           "affine2:g64:symmetric",
                                           "affine3:g64:token-major",
                                           "affine4:g128",
                                           "affine4:g64",
                                           "lut3:g64",
                                           "turbo3:g64"};
  std::vector<std::string> keys = values;
  keys.insert(keys.end(), {"affine2:per-channel", "affine3:g64:per-channel:symmetric",
                           "affine4:g64:per-channel", "affine8:per-channel:token-major", "sketch",
                           "project", "project:dct", "project:svd", "affine4:per-channel",
                           "sketch:g64:r13", "sketch:r3:s3", "project:dct:r20"});
  for (size_t i = 0; i < keys.size(); ++i) {
    for (const int size : {64, 128, 256}) {
      for (const Span span : {Span{1, 700}, {9, 260}}) {
        expect_attention(device(), {.sequences = {span},
                                    .heads = 5,
                                    .kv_heads = 1,
                                    .size = size,
                                    .key_format = keys[i],
                                    .value_format = values[(i + size / 64) % values.size()]});
      }
    }
  }
}

/// Many queries read a page together, though it is in the exact window of only some of them.
TEST_P(PackedAttentionOp, TheWindowMovesWithinAPrompt) {
  for (const auto& [heads, exact_pages] : {std::pair(1, 0), {1, 2}, {3, 1}, {4, kLargestIndex}}) {
    for (const auto& sequences :
         {std::vector<Span>{{150, 460}}, {{131, 131}, {70, 40}, {1, 300}}}) {
      expect_attention(device(), {.sequences = sequences,
                                  .heads = heads,
                                  .kv_heads = 1,
                                  .padding = 2,
                                  .causal = heads != 4 || sequences.size() > 1,
                                  .bad_pages = heads == 3,
                                  .key_format = "affine4:g64:per-channel",
                                  .value_format = "affine4:g64",
                                  .exact_pages = exact_pages});
    }
  }
}

/// Decoded in f16, the top code of such a group would round to infinity.
TEST_P(PackedAttentionOp, ValuesMayReachTheEndsOfF16) {
  for (const char* name : {"affine4", "affine4:per-channel", "affine2:symmetric", "int8", "lut2"}) {
    for (const int queries : {1, 40}) {
      const PageShape shape = {parse_page_format(name), 64, 64};
      Stage stage(device());
      const Tensor rows = stage.in(
          Array::of(F16, 64, 64, [](int64_t, int64_t d) { return d % 2 == 0 ? 65504 : -65504; }));
      const auto pool = [&] { return stage.out(Array::poison(U8, 1, page_bytes(shape))); };
      const Tensor first = stage.in(Array::indices({0}));
      const Attention op = {
          .q = stage.in(Array::of(F32, queries, 64, [](int64_t, int64_t d) { return d * 1e-4; })),
          .cache = {rows, rows},
          .page_table = stage.in(Array::indices({-1})),
          .query_starts = stage.in(Array::indices({0, queries})),
          .lengths = stage.in(Array::indices({64})),
          .y = stage.out(Array::poison(F32, queries, 64)),
          .packed = {pool(), pool(), shape.format, shape.format},
          .packed_table = first};
      device().run(KvCompress{op.cache, op.packed, first, first});
      device().run(op);
      const Array y = stage.read(op.y);
      for (size_t i = 0; i < y.values.size(); ++i) {
        ASSERT_NEAR(y.values[i], i % 2 == 0 ? 65504 : -65504, 3e-3 * 65504) << name;
      }
    }
  }
}

TEST_P(PackedAttentionOp, WindowsAndShapes) {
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

TEST_P(PackedAttentionOp, SelectedPages) {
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

TEST_P(PackedAttentionOp, ListsThatAreLongOrOfBlocksOrForEachHead) {
  for (const char* format : {"", "turbo3"}) {
    const AttentionCase cases[] = {{.selected = 700},
                                   {.selected = 4, .block_pages = 3},
                                   {.selected = 3, .list_per_head = true, .block_pages = 2}};
    for (AttentionCase test : cases) {
      test.sequences = {{2, 1100}, {0, 9}, {3, 70}};
      test.key_format = test.value_format = format;
      expect_attention(device(), test);
    }
  }
}

/// Only the two pages in use are touched, so the pool costs address space alone.
TEST_P(PackedAttentionOp, PoolsBeyondFourGigabytes) {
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
  if (device().uses_handles()) GTEST_SKIP() << "WGSL counts bytes in 32 bits";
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

}  // namespace
}  // namespace packdot
