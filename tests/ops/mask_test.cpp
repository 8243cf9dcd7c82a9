// Attention with a mask, and the op that makes one from a list of blocks.
#include <gtest/gtest.h>

#include "ops/attention_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(MaskOp);

/// In both batches, last pages are partly filled and every kind of Batch's masks occurs.
void expect_masks(const Device& device, const std::vector<AttentionCase>& cases,
                  const std::vector<Span>& sequences) {
  for (AttentionCase test : cases) {
    test.sequences = sequences;
    test.mask = true;
    expect_attention(device, test);
  }
}

TEST_P(MaskOp, FewQueries) {
  expect_masks(
      device(),
      {{.padding = 2},
       {.heads = 12, .kv_heads = 1, .size = 256, .out = BF16},
       {.size = 128, .page_tokens = 128, .bad_pages = true, .sinks = true},
       {.heads = 3, .kv_heads = 1, .size = 20, .page_tokens = 16, .placing = Misaligned},
       {.page_tokens = 16, .placing = Strided, .table_pages = 5},  // ends within a word of the mask
       {.heads = 6,
        .kv_heads = 1,
        .size = 256,
        .key_format = "affine4:g64:per-channel",
        .value_format = "affine4:g64"},
       {.key_format = "turbo3", .exact_pages = 1},
       {.page_tokens = 16, .key_format = "affine3"},
       {.cache_type = U8, .coding = KvCoding::E4m3}},
      {{1, 700}, {1, 1}, {1, 333}, {2, 130}, {1, 65}, {1, 64}, {1, 0}});
}

TEST_P(MaskOp, Prompts) {
  expect_masks(
      device(),
      {{.padding = 3},
       {.heads = 3, .kv_heads = 1, .size = 128, .placing = Strided, .causal = false},
       {.heads = 3, .kv_heads = 1, .size = 256, .out = BF16, .bad_pages = true},
       {.heads = 2, .kv_heads = 1, .size = 256, .page_tokens = 128, .sinks = true},
       {.heads = 2, .kv_heads = 1, .size = 256, .table_pages = 1},  // too short to be split
       {.heads = 2, .kv_heads = 1, .size = 256, .page_tokens = 32},
       {.heads = 5,
        .kv_heads = 1,
        .size = 20,
        .page_tokens = 16,
        .placing = Misaligned,
        .offsets = {100, 3, 0}},
       {.heads = 3,
        .kv_heads = 1,
        .size = 256,
        .key_format = "affine4:g64:per-channel",
        .value_format = "affine4:g64",
        .exact_pages = 1},
       {.heads = 2, .kv_heads = 1, .size = 256, .placing = Misaligned, .key_format = "int8"},
       {.size = 128, .key_format = "turbo3"},
       {.cache_type = BF16}},
      {{70, 333}, {45, 45}, {1, 130}});
}

/// A single query's mask alone decides which pages a kernel may skip.
TEST_P(MaskOp, OneTokenOfALongSequence) {
  expect_masks(device(), {{.size = 256}, {.key_format = "affine4"}}, {{1, 2500}});
}

TEST_P(MaskOp, FromBlocks) {
  Random random(1);
  for (const int block_tokens : {1, 4, 32}) {
    for (const auto& [words, listed] : {std::pair(1, 1), {6, 5}, {301, 600}}) {
      SCOPED_TRACE(fmt::format("{} words, lists of {} blocks of {}", words, listed, block_tokens));
      const int count = 32 * words / block_tokens;
      const int32_t outside[] = {-1, count, kLargestIndex, -kLargestIndex - 1, 1 << 27};
      const Array valid =
          Array::indices({count, count / 2, count - 1, 0, -3, kLargestIndex, 1 << 27});
      const Array blocks = Array::of(I32, valid.cols, listed, [&](int64_t m, int64_t j) {
        return (m + j) % 4 == 3 ? outside[random() % 5] : static_cast<int32_t>(random() % count);
      });
      const Array y =
          Array::of(I32, valid.cols, words, [](int64_t, int64_t) { return 0x12345678; });
      const Placing placing = kPlacings[listed % 3];
      const auto build = [&](Stage& stage) -> std::vector<Op> {
        return {BlockMask{stage.in(blocks, placing), stage.in(valid, placing), block_tokens,
                          stage.out(y, placing)}};
      };
      expect_matches_reference(device(), build, kNotOnWebGpu);
    }
  }
}

}  // namespace
}  // namespace packdot
