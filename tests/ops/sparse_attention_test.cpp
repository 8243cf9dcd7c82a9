// Attention over lists of blocks, and on the caches and batches that come with an index.
#include "ops/attention_case.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using enum DType;

PACKDOT_DEVICE_SUITE(SparseAttentionOp);

TEST_P(SparseAttentionOp, EveryCoding) {
  for (const auto& [coding, type, size] : {std::tuple(KvCoding::Float, BF16, 64),
                                           {KvCoding::Float, BF16, 7},
                                           {KvCoding::E4m3, U8, 128},
                                           {KvCoding::E4m3, U8, 21},
                                           {KvCoding::Nvfp4, U8, 256},
                                           {KvCoding::Nvfp4, U8, 48}}) {
    for (const int selected : {0, 2}) {
      expect_attention(device(), {.sequences = kRagged,
                                  .size = size,
                                  .bad_pages = true,
                                  .selected = selected,
                                  .cache_type = type,
                                  .coding = coding});
    }
  }
}

TEST_P(SparseAttentionOp, ListsOfBlocksForEachHeadOrKvHead) {
  for (const char* format : {"", "affine4"}) {
    for (const bool per_head : {false, true}) {
      for (const auto& sequences : {kRagged, {{1, 900}}}) {
        expect_attention(device(), {.sequences = sequences,
                                    .heads = 6,
                                    .page_tokens = 32,
                                    .padding = sequences.size() > 1 ? 2 : 0,
                                    .key_format = format,
                                    .selected = 3,
                                    .list_per_head = per_head,
                                    .block_pages = per_head ? 3 : 2,
                                    .ragged = true});
      }
    }
  }
}

TEST_P(SparseAttentionOp, ManyHeadsShareAList) {
  for (const auto& [heads, size] : {std::pair(32, 128), {18, 21}, {40, 256}}) {
    for (const auto& sequences : {kRagged, {{1, 2000}}}) {
      expect_attention(device(), {.sequences = sequences,
                                  .heads = heads,
                                  .size = size,
                                  .page_tokens = 32,
                                  .padding = 1,
                                  .bad_pages = true,
                                  .selected = 5,
                                  .block_pages = 3,
                                  .ragged = size == 128});
    }
  }
}

/// So many lists name each block that a device may read it once for all of them.
class SparsePrompt : public OnEveryDevice {
 protected:
  void expect(AttentionCase test) const {
    if (test.sequences.empty()) test.sequences = {{90, 330}, {0, 20}, {70, 70}, {3, 257}};
    test.selected = std::max(test.selected, 4);
    test.block_pages = kBlockTokens / test.page_tokens;
    expect_attention(device(), test);
    if (!GetParam().name.starts_with("cuda")) return;
    Stage stage(device());
    const std::string kernels = device().describe(Batch(test).stage_on(stage, {}, {}));
    EXPECT_EQ(kernels.find("by_block") != std::string::npos, is_hopper()) << kernels;
  }

 private:
  bool is_hopper() const {
    return GetParam().description.find("sm_90") != std::string::npos &&
           GetParam().name.find("portable") == std::string::npos;
  }
};

INSTANTIATE_TEST_SUITE_P(, SparsePrompt, testing::ValuesIn(list_devices()), device_name);

TEST_P(SparsePrompt, EveryCoding) {
  for (const auto& [coding, type] : {std::pair(KvCoding::Float, F16),
                                     {KvCoding::Float, BF16},
                                     {KvCoding::E4m3, U8},
                                     {KvCoding::Nvfp4, U8}}) {
    for (const int size : {64, 128, 256}) {
      expect({.heads = 6,
              .size = size,
              .page_tokens = std::min(size, 128),
              .padding = 2,
              .bad_pages = true,
              .ragged = size == 128,
              .cache_type = type,
              .coding = coding});
    }
  }
}

TEST_P(SparsePrompt, CompressedPagesAndTheirExactWindow) {
  int exact_pages = 0;
  for (const char* format : {"affine4", "turbo3", "lut4", "f16", "f32"}) {
    expect({.size = exact_pages % 2 == 0 ? 128 : 64,
            .key_format = format,
            .exact_pages = exact_pages++ % 3,
            .ragged = exact_pages > 2});
  }
}

TEST_P(SparsePrompt, ListsMasksAndTypes) {
  expect(
      {.heads = 6, .in = BF16, .out = F16, .placing = Placing::Misaligned, .list_per_head = true});
  expect({.out = BF16, .lse = false, .causal = false, .scale = -0.2F});
  expect({.offsets = {100, 0, -9, kLargestIndex}});
}

TEST_P(SparsePrompt, ManyQueriesOnABlockAndLongLists) {
  expect({.sequences = {{300, 300}}, .heads = 16, .kv_heads = 1, .selected = 5});
  expect({.sequences = {{141, 200}}, .heads = 16, .kv_heads = 1, .selected = 2048});
}

TEST_P(SparseAttentionOp, QueryOffsets) {
  for (const char* format : {"", "affine4"}) {
    for (const int selected : {0, 2}) {
      expect_attention(device(), {.sequences = kRagged,
                                  .key_format = format,
                                  .selected = selected,
                                  .ragged = selected > 0,
                                  .offsets = {kLargestIndex, -9, 0, 62, 5, 55, INT32_MIN}});
    }
  }
}

TEST_P(SparseAttentionOp, RaggedPagesWithoutAMask) {
  expect_attention(device(), {.sequences = kRagged, .causal = false, .ragged = true});
  expect_attention(device(), {.sequences = {{2, 500}, {1, -3}}, .table_pages = 3, .ragged = true});
}

TEST_P(SparseAttentionOp, DecodesEveryE4m3Byte) {
  Stage stage(device());
  const Tensor bytes = stage.in(Array::of(U8, 16, 256, [](int64_t, int64_t d) { return d; }));
  const auto zeros = [&](DType type, int64_t rows) {
    return stage.in(Array::of(type, rows, 256, [](int64_t, int64_t) { return 0; }));
  };
  const Attention op = {.q = zeros(F32, 1),
                        .cache = {zeros(U8, 16), bytes, 1, 16, KvCoding::E4m3},
                        .page_table = stage.in(Array::indices({0})),
                        .query_starts = stage.in(Array::indices({0, 1})),
                        .lengths = stage.in(Array::indices({1})),
                        .y = stage.out(Array::poison(F32, 1, 256))};
  device().run(op);
  const Array y = stage.read(op.y);
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = byte >> 3 & 15;
    const double size = std::ldexp((exponent > 0 ? 8 : 0) + byte % 8, std::max(exponent, 1) - 10);
    if (byte % 128 == 127) {
      EXPECT_TRUE(std::isnan(y.at(0, byte)));
    } else {
      EXPECT_EQ(y.at(0, byte), byte < 128 ? size : -size) << byte;
    }
  }
}

TEST(SparseAttentionChecks, NameTheCause) {
  Stage stage(reference_device());
  const Attention valid = Batch({.sequences = kDecode,
                                 .selected = 3,
                                 .ragged = true,
                                 .cache_type = U8,
                                 .coding = KvCoding::Nvfp4})
                              .stage_on(stage, {}, {});
  const auto refused = [&](const auto& change, std::string_view cause) {
    Attention op = valid;
    change(op);
    EXPECT_TRUE(refuses([&] { reference_device().describe(op); }, cause));
  };
  refused([](auto& op) { op.list_per_head = true; }, "selected has 6 columns");
  refused([](auto& op) { op.block_pages = 0; }, "block_pages must be 1 to 65536, not 0");
  refused([](auto& op) { op.lengths = op.query_starts; }, "ragged takes the place of");
  refused([](auto& op) { op.query_offsets = op.query_starts; }, "query_offsets must be [1, 4]");
  refused([](auto& op) { op.cache.value_scales = {}; }, "cache.value_scales is missing");
  refused([](auto& op) { op.cache.coding = KvCoding::E4m3; }, "only an nvfp4 cache takes scales");
  refused([](auto& op) { op.cache.coding = KvCoding::Float; }, "cache.keys must be f16, not u8");
  refused([](auto& op) { op.cache.key_tensor_scale = NAN; }, "a tensor scale must be finite");
  refused([](auto& op) { op.packed_table = op.ragged.pages; }, "without compressed pages");
  const KvAppend append = {valid.y, valid.y, valid.query_starts, valid.cache};
  EXPECT_TRUE(refuses([&] { reference_device().describe(append); }, "coded or scaled"));
}

}  // namespace
}  // namespace packdot
