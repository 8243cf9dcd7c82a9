// Small products reach only a few of the matmul's block shapes, so these ask for each in turn.
#include "backends/cuda/cuda_test.h"
#include "backends/cuda/kernels/hopper/gemm.h"
#include "backends/cuda/kernels/hopper/matvec.h"
#include "core/check.h"
#include "formats/unpack.h"
#include "ops/image_cases.h"
#include "ops/linear_case.h"
#include "support/refusal.h"

namespace packdot::cuda {
namespace {

class BlockShapes : public OnCuda, public testing::WithParamInterface<size_t> {};

TEST_P(BlockShapes, EveryFormat) {
  const Device forced = open_with_shape(std::to_string(GetParam()), portable());
  for (const WeightKind& kind : weight_kinds()) {
    // Two blocks each way, the second ragged, and enough columns to go round the ring.
    const Pipeline pipeline(scheme_of(layout_of(kind.random(1, 1)).scheme),
                            kBlockShapes[GetParam()]);
    const BlockShape& shape = pipeline.shape;
    const int64_t cols = kind.fit((pipeline.stages + 1) * pipeline.tile.cols + 75);
    const int64_t rows = shape.rows() + 6;
    expect_linear(forced, {.x = activations(DType::BF16, shape.tokens + 3, cols),
                           .parts = {kind.random(rows + 1, cols)},
                           .bias = true,
                           .residual = Residual::InPlace});
    expect_linear(forced, {.x = activations(DType::F32, shape.tokens - 3, kind.fit(100)),
                           .parts = {kind.random(rows, 100)},
                           .output = DType::BF16,
                           .swiglu = true,
                           .gate = true});
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, BlockShapes, testing::Range<size_t>(0, kBlockShapes.size()));

class GemmShapes : public OnCudaHopper, public testing::WithParamInterface<size_t> {
 protected:
  static Device open_with_splits(int splits) {
    return open_with_shape(fmt::format("{}/{}", kBlockShapes.size() + 1 + GetParam(), splits));
  }
};

TEST_P(GemmShapes, EveryFormat) {
  const GemmShape& shape = kGemmShapes[GetParam()];
  const Device forced = open_with_splits(1);
  for (const WeightKind& kind : weight_kinds()) {
    if (!has_gemm(layout_of(kind.random(1, 1)).scheme, shape) && shape.bytes_only) continue;
    // Two blocks each way, the second ragged, and enough columns to go round the ring.
    const GemmPlan plan(layout_of(kind.random(1, 1)).scheme, shape);
    const int64_t cols = kind.fit((plan.stages + 1) * plan.tile.cols + 75);
    expect_linear(forced, {.x = activations(DType::BF16, shape.tokens + 3, cols),
                           .parts = {kind.random(shape.rows() + 8, cols)},
                           .bias = true,
                           .residual = Residual::InPlace});
  }
}

TEST_P(GemmShapes, EveryWayToTheOutputs) {
  const GemmShape& shape = kGemmShapes[GetParam()];
  const std::vector<LinearCase> ends = {
      {.output = DType::BF16, .bias = true},
      {.output = DType::F16, .swiglu = true, .gate = true},
      {.swiglu = true, .residual = Residual::InPlace},
      {.output = DType::BF16, .placing = Placing::Misaligned, .residual = Residual::Apart},
      {.output = DType::BF16, .swiglu = true, .activation = Activation::GeluTanh},
      {.bias = true, .swiglu = true, .activation = Activation::Clamped}};
  for (const int splits : {1, 2, 3, 8}) {
    const Device forced = open_with_splits(splits);
    int tokens = shape.tokens - 9;
    for (LinearCase test : ends) {
      const bool int8 = shape.bytes_only || tokens % 2 == 0;
      const WeightKind kind = {.format = int8 ? Format::W8A8 : Format::Q4_K};
      test.x = activations(DType::F32, tokens += 7, splits == 8 ? 2304 : 768);
      test.parts = {kind.random(shape.rows() + 16, test.x.cols)};
      expect_linear(forced, test);
    }
  }
}

TEST_P(GemmShapes, EveryWidth) {
  const GemmShape& shape = kGemmShapes[GetParam()];
  const WeightKind kind = {.format = shape.bytes_only ? Format::W8A8 : Format::Q4_K};
  for (int width = shape.tokens; width > 0; width = shape.width_below(width)) {
    for (const int last : {width, shape.width_below(width) + 1}) {
      expect_linear(open_with_splits(last % 2 + 1),
                    {.x = activations(DType::BF16, shape.tokens + last, 512),
                     .parts = {kind.random(48, 512)}});
    }
  }
}

TEST_P(GemmShapes, MoreJobsThanMultiprocessors) {
  const GemmShape& shape = kGemmShapes[GetParam()];
  const WeightKind kind = {.format = shape.bytes_only ? Format::W8A8 : Format::Q4_0};
  // With an even number of blocks of rows they go in pairs, whose second has few tokens or none.
  for (const auto& [blocks, tokens] : {std::pair(30, 1030), {29, 1030}, {30, 1144}}) {
    expect_linear(open_with_splits(1), {.x = activations(DType::BF16, tokens, 160),
                                        .parts = {kind.random(int64_t{blocks} * shape.rows(), 160)},
                                        .output = DType::BF16,
                                        .swiglu = true});
  }
}

TEST_P(GemmShapes, Windows) {
  constexpr int kAll = kFactors | kSilu | kBias | kInPlace;
  const int64_t rows = kGemmShapes[GetParam()].rows();
  const Device whole = open_with_splits(1);
  expect_convolution(whole, {31, 37, 64, rows + 16, 3, Format::BF16, DType::BF16}, kAll);
  expect_convolution(whole, {2, 300, 128, 16, 3, Format::BF16, DType::BF16, Placing::Strided}, 0);
  expect_convolution(whole, {140, 1, 128, 32, 3, Format::BF16}, kAll | kUpsample);
  expect_convolution(whole, {1030, 1, 64, 3, 3, Format::BF16}, kResidual);
  expect_convolution(open_with_splits(3), {9, 40, 192, 16, 3, Format::BF16, DType::BF16}, kAll);
}

INSTANTIATE_TEST_SUITE_P(cuda, GemmShapes, testing::Range<size_t>(0, kGemmShapes.size()));

class MatvecSizes : public OnCudaHopper, public testing::WithParamInterface<int> {};

TEST_P(MatvecSizes, EveryFormat) {
  for (const WeightKind& kind : weight_kinds()) {
    // Some blocks take two tiles, and the last stage is ragged.
    const int64_t cols = kind.fit(2880);
    expect_linear(device(), {.x = activations(DType::F32, GetParam() - 1, cols),
                             .parts = {kind.random(132 * 16 + 51, cols)},
                             .norm = true,
                             .residual = Residual::Apart});
  }
}

TEST_P(MatvecSizes, RoundTheRing) {
  const WeightKind kind = {.format = Format::Q8_0};
  expect_linear(device(), {.x = activations(DType::BF16, GetParam(), 4160),
                           .parts = {kind.random(int64_t{132} * 16 * 5, 4160)},
                           .swiglu = true});
  expect_linear(device(), {.x = activations(DType::F32, GetParam() / 2 + 1, 10944),
                           .parts = {kind.random(65, 10944)},
                           .residual = Residual::InPlace});
}

INSTANTIATE_TEST_SUITE_P(cuda, MatvecSizes, testing::ValuesIn(kMatvecTokens));

TEST_F(OnCuda, OneAndTwoBitsMeetIntegersOfSixteenBits) {
  for (const Device& each : {device(), Device::open(portable())}) {
    for (const Format format : {Format::Q1_0, Format::Q2_0, Format::TQ2_0}) {
      const WeightKind kind = {.format = format};
      for (const auto& [tokens, cols] :
           {std::pair(1, 512), {1, 4096}, {2, 5120}, {4, 5632}, {1, 21504}}) {
        for (const DType type : {DType::F32, DType::BF16}) {
          const LinearCase test = {.x = activations(type, tokens, kind.fit(cols)),
                                   .parts = {kind.random(132 * 16 + 38, cols)},
                                   .norm = tokens != 2,
                                   .swiglu = tokens == 4};
          expect_linear(each, test);
          EXPECT_NE(describe(each, test).find("integer_matvec"), std::string::npos);
        }
      }
      // More tiles in a block than it has warps.
      expect_linear(each, {.x = activations(DType::BF16, 3, 1024),
                           .parts = {kind.random(132 * 16 * 19 + 5, 1024)},
                           .bias = true,
                           .residual = Residual::Apart});
    }
  }
}

TEST_F(OnCuda, RangesOfEveryFormat) {
  const Device rtx = Device::open(portable());
  int tokens = 0;
  for (const WeightKind& kind : weight_kinds()) {
    // Warps go round their rings and on to other tiles, and a tile's last unit may be ragged.
    const int64_t cols = kind.fit(4160);
    const LinearCase test = {
        .x = activations(tokens % 3 == 0 ? DType::BF16 : DType::F32, tokens % 3 + 1, cols),
        .parts = {kind.random(132 * 16 * 2 + 51, cols)},
        .norm = tokens % 2 == 0,
        .residual = Residual::InPlace};
    ++tokens;
    expect_linear(rtx, test);
    EXPECT_EQ(describe(rtx, test).find("_matvec") == std::string::npos, kind.format == Format::F32);
  }
  // So many tiles that a multiprocessor takes several blocks.
  expect_linear(rtx, {.x = activations(DType::F32, 4, 256),
                      .parts = {WeightKind{.format = Format::Q6_K}.random(132 * 16 * 40, 256)},
                      .bias = true,
                      .swiglu = true});
}

TEST_F(OnCuda, OpsThatGoInBands) {
  expect_convolution(device(), {150, 130, 400, 2, 3}, kFactors | kSilu | kInPlace);
  expect_wide_attention(device(), {70, (1 << 20) + 3, 8, DType::F16, Placing::Packed, 6});
  expect_wide_attention(device(), {600, 1100, 512, DType::BF16, Placing::Packed, 3});
}

TEST_F(OnCuda, PrologueOfManyRowsOrLongOnes) {
  for (const auto& [m, k] : {std::pair(7000, 256), {3, 12544}}) {
    expect_linear(device(), {.x = activations(DType::F32, m, k),
                             .parts = {WeightKind{.format = Format::W8A8}.random(16, k)},
                             .modulation = true,
                             .rotation = 256});
  }
}

TEST_F(OnCuda, TheShapeAskedForIsTheOneDescribed) {
  const Device forced = open_with_shape("4");
  const Buffer x = forced.allocate(DType::F32, 1, 256);
  const Buffer y = forced.allocate(DType::F32, 1, 16);
  EXPECT_EQ(forced.describe(Linear{x, forced.load(random_matrix(Format::Q4_K, 16, 256, 1)), y}),
            "norm + matmul(int4_super, 64 rows x 32 tokens)");
  EXPECT_TRUE(refuses([] { open_with_shape("wide"); }, "PACKDOT_CUDA_SHAPE must be 0 to"));
}

}  // namespace
}  // namespace packdot::cuda
