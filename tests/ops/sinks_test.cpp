// Attention with sinks. Each kernel must count a sink once, however it splits the keys.
#include <gtest/gtest.h>

#include "ops/attention_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(SinksOp);

void expect_sinks(const Device& device, const std::vector<AttentionCase>& cases,
                  const std::vector<Span>& sequences) {
  for (AttentionCase test : cases) {
    test.sequences = sequences;
    test.sinks = true;
    expect_attention(device, test);
  }
}

TEST_P(SinksOp, Decoding) {
  expect_sinks(device(),
               {{.heads = 16, .padding = 2, .out = BF16},
                {.heads = 8, .size = 128, .table_pages = 1},  // too short to be split
                {.size = 256, .window = 128},
                {.heads = 7,
                 .kv_heads = 1,
                 .size = 20,
                 .page_tokens = 16,
                 .placing = Misaligned,
                 .bad_pages = true},
                {.heads = 20, .kv_heads = 1},
                {.heads = 20, .kv_heads = 1, .size = 128, .window = 17},
                {.heads = 8,
                 .key_format = "affine4:g64:per-channel",
                 .value_format = "turbo3",
                 .window = 300},
                {.cache_type = U8, .coding = KvCoding::E4m3}},
               {{1, 1}, {1, 0}, {1, 65}, {1, 700}});
}

TEST_P(SinksOp, Prompts) {
  expect_sinks(device(),
               {{.heads = 8, .kv_heads = 1, .padding = 3, .out = BF16},
                {.size = 128, .window = 37},
                {.heads = 3, .kv_heads = 1, .size = 256, .bad_pages = true},
                {.heads = 3, .kv_heads = 1, .size = 256, .window = 64},
                {.heads = 7, .kv_heads = 1, .page_tokens = 16, .causal = false},
                {.size = 80, .page_tokens = 32, .ragged = true, .window = 20},
                {.key_format = "affine4:g64:per-channel", .value_format = "affine4:g64"},
                {.size = 128, .placing = Misaligned, .key_format = "turbo3", .window = 128},
                {.cache_type = BF16}},
               {{70, 330}, {40, 33}, {1, 9}});
}

TEST_P(SinksOp, ListsOfBlocks) {
  expect_sinks(device(),
               {{.page_tokens = 16, .selected = 5},
                {.heads = 16, .kv_heads = 1, .size = 128, .selected = 2, .block_pages = 2}},
               {{20, 300}, {1, 70}});
}

}  // namespace
}  // namespace packdot
