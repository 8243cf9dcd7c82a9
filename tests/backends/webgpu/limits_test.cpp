// What WebGPU's limits make the back end do: small bindings stand in for large operands, and the
// baseline has 8 bindings, 16 KiB for a workgroup and no subgroups.
#include "backends/webgpu/plan.h"
#include "backends/webgpu/webgpu_test.h"
#include "ops/attention_case.h"
#include "ops/experts_case.h"
#include "ops/image_cases.h"
#include "runtime/transfer.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using enum DType;
using Ops = std::vector<Op>;

class WebGpuLimits : public WebGpuTest {
 protected:
  Device tight() const { return variant("baseline:bind=64"); }
};

PackedMatrix weights(Format format, int64_t rows, int64_t cols) {
  return WeightKind{.format = format}.random(rows, cols);
}

TEST_F(WebGpuLimits, ProductsSplitTheirWeightsAndTheirTokens) {
  for (const Format format : {Format::Q4_K, Format::W8A8, Format::BF16}) {
    for (const int64_t m : {1, 130}) {
      expect_linear(tight(), {.x = activations(F32, m, 256),
                              .parts = {weights(format, 602, 256)},
                              .output = F16,
                              .bias = true,
                              .swiglu = true,
                              .residual = Residual::Apart,
                              .gate = true,
                              .modulation = true,
                              .rotation = 64});
    }
  }
  expect_linear(tight(), {.x = activations(F32, 3, 256),
                          .parts = {weights(Format::Q6_K, 701, 256), weights(Format::Q1_0, 9, 256)},
                          .norm = true});
}

TEST_F(WebGpuLimits, ExpertsSplitTheirWeightsAndTheirTokens) {
  for (const int64_t tokens : {1, 90}) {
    expect_experts(tight(), {.route = {.tokens = tokens, .cols = 256, .experts = 3},
                             .gate = {.format = Format::Q8_0},
                             .width = 160,
                             .residual = Residual::InPlace});
    expect_experts(tight(), {.route = {.tokens = tokens,
                                       .cols = 256,
                                       .experts = 3,
                                       .biases = true,
                                       .expert_scales = true},
                             .gate = {.format = Format::Q8_0},
                             .width = 160,
                             .activation = Activation::Clamped,
                             .gate_up_bias = true,
                             .down_bias = true,
                             .own_norm = true});
  }
}

TEST_F(WebGpuLimits, WideProductsTakeTheLargestTiles) {
  for (const Format format : {Format::Q4_1, Format::W8A8, Format::F16}) {
    for (const int64_t m : {250, 500}) {
      expect_linear(device(), {.x = activations(F32, m, 64), .parts = {weights(format, 8200, 64)}});
    }
  }
}

TEST_F(WebGpuLimits, RowsAreFoundInEveryPiece) {
  Random random(1);
  const PackedMatrix table = weights(Format::Q8_0, 999, 256);
  const Array x = Array::random(random, F32, 999, 50);
  const Array ids = Array::of(I32, 1, 400, [](int64_t, int64_t i) { return i * 7 % 1010 - 5; });
  expect_matches_reference(tight(), [&](Stage& stage) -> Ops {
    const auto rounding = [](int64_t, int64_t) { return 0x1p-24; };
    return {Embed{stage.device().load(table), stage.in(ids),
                  stage.out(Array::poison(F32, 400, 256), Placing::Packed, rounding)},
            GatherRows{stage.in(x), stage.in(ids), stage.out(Array::poison(F32, 400, 50))},
            Argmax{stage.in(x), stage.out(Array::poison(I32, 1, 999))}};
  });
}

TEST_F(WebGpuLimits, PicturesSplitIntoBands) {
  for (const int extras : {kFactors | kSilu | kInPlace, kUpsample | kBias}) {
    expect_convolution(
        tight(), {.height = 41, .width = 24, .channels = 32, .outputs = 24, .side = 3}, extras);
  }
  Random random(2);
  const Array x = Array::random(random, F32, 1500, 32, 5, 7);
  const Array vector = Array::random(random, F32, 1, 32);
  expect_matches_reference(tight(), [&](Stage& stage) -> Ops {
    // The results reach 11, and take a few roundings.
    const auto rounding = [](int64_t, int64_t) { return 11 * 0x1p-21; };
    return {GroupNormFactors{stage.in(x), stage.in(vector), stage.in(vector),
                             stage.out(Array::poison(F32, 2, 32), Placing::Packed, rounding), 4}};
  });
  expect_wide_attention(tight(), {70, 20, 512, F32, Placing::Packed, 1});
}

TEST_F(WebGpuLimits, AttentionSplitsItsQueriesAndGathersItsIndices) {
  const AttentionCase test = {
      .sequences = {{70, 90}, {0, 3}, {61, 61}}, .heads = 8, .kv_heads = 1, .padding = 9};
  expect_attention(tight(), test);
  AttentionCase everything = test;
  everything.key_format = everything.value_format = "affine4";
  everything.page_tokens = 16;
  everything.selected = 3;
  everything.ragged = true;
  everything.offsets = {5, 0, 0};
  expect_attention(tight(), everything);
  everything.sinks = true;
  expect_attention(tight(), everything);
}

TEST_F(WebGpuLimits, HeadsOf512FitTheBaseline) {
  for (const char* format : {"", "affine4"}) {
    expect_attention(variant("baseline"), {.sequences = {{9, 140}, {1, 5}},
                                           .heads = 8,
                                           .kv_heads = 1,
                                           .size = 512,
                                           .key_format = format});
  }
}

TEST_F(WebGpuLimits, NormAddSplitsItsRows) {
  Random random(4);
  const Array rows = Array::random(random, F32, 130, 256),
              weight = Array::random(random, F32, 1, 256);
  expect_matches_reference(tight(), [&](Stage& stage) -> Ops {
    const auto norm = [&] { return Norm{stage.in(weight)}; };
    // The results reach 5, and take three norms.
    const auto rounding = [](int64_t, int64_t) { return 15 * 0x1p-19; };
    return {NormAdd{stage.in(rows), norm(), stage.in(rows),
                    stage.out(Array::poison(F32, 130, 256), Placing::Packed, rounding), 1,
                    stage.in(rows), norm(), norm()}};
  });
}

TEST_F(WebGpuLimits, TheIndexerSplitsItsQueriesAndItsHeads) {
  constexpr int kTokens = 700, kHeads = 8, kBlocks = 6;
  Random random(3);
  const Array q = Array::random(random, F32, kTokens, kHeads * 16);
  const Array k = Array::random(random, F32, kTokens, 16);
  const IndexFormat format = {Fp4Format::Mxfp4, ScaleLayout::Preordered};
  // Sums of so few and so similar products are exact, so the lists must be equal too.
  expect_matches_reference(tight(), [&](Stage& stage) -> Ops {
    const auto vectors = [&](int64_t rows, int64_t heads) -> IndexVectors {
      const ScalesShape scales = scales_shape(format, rows, heads);
      return {stage.out(Array::poison(U8, rows, heads * kIndexBytes)),
              stage.out(Array::poison(U8, scales.rows, scales.cols))};
    };
    const auto counting = [&](int count) {
      return stage.in(Array::of(I32, 1, count, [](int64_t, int64_t i) { return i; }));
    };
    const Tensor starts = stage.in(Array::indices({0, kTokens}));
    const BlockScores scores = {
        .q = vectors(kTokens, kHeads),
        .index = {vectors(int64_t{kBlocks} * kBlockTokens, 1)},
        .format = format,
        .query_starts = starts,
        .ragged = {starts, stage.in(Array::indices({0, kBlocks})), counting(kBlocks)},
        .y = stage.out(Array::poison(F32, int64_t{kHeads} * kBlocks, kTokens)),
        .causal = true,
        .valid = stage.out(Array::poison(I32, 1, kTokens))};
    return {IndexQuantize{stage.in(q), scores.q, format},
            IndexAppend{stage.in(k), counting(kTokens), scores.index, format}, scores,
            TopBlocks{.scores = scores.y,
                      .heads = kHeads,
                      .valid = scores.valid,
                      .y = stage.out(Array::poison(I32, kTokens, int64_t{kHeads} * 2))}};
  });
}

TEST_F(WebGpuLimits, OpsGiveTheSameResultsInManySubmissions) {
  const Device timid = variant("submit=1");
  for (const int64_t m : {1, 130}) {
    expect_linear(timid, {.x = activations(F32, m, 256),
                          .parts = {weights(Format::Q4_K, 602, 256)},
                          .residual = Residual::InPlace});
  }
  expect_experts(timid, {.route = {.tokens = 90, .cols = 256, .experts = 3},
                         .gate = {.format = Format::Q8_0},
                         .width = 160});
  expect_attention(timid, {.sequences = {{70, 290}, {0, 3}, {61, 61}}, .heads = 8, .kv_heads = 1});
  expect_convolution(timid, {.height = 41, .width = 24, .channels = 32, .outputs = 24, .side = 3},
                     kFactors | kInPlace);
  expect_wide_attention(timid, {70, 20, 512, F32, Placing::Packed, 1});
}

TEST_F(WebGpuLimits, SubmissionsAreCutByTheirWork) {
  const Device timid = variant("submit=400");
  const Buffer x = to_device(timid, std::vector<float>(size_t{512} * 1024), 512);
  const Buffer y = timid.allocate(F32, 512, 1024);
  const Matrix square = timid.load(weights(Format::Q8_0, 1024, 1024));
  webgpu::Gpu& gpu = *static_cast<webgpu::Memory*>(x.tensor().memory)->gpu;
  const auto submissions = [&](int products, int64_t tokens) {
    webgpu::Scratch scratch;
    webgpu::Recorder recorder(gpu, scratch);
    for (int i = 0; i < products; ++i) {
      encode(recorder,
             Linear{x.tensor().slice_rows(0, tokens), square, y.tensor().slice_rows(0, tokens)});
    }
    webgpu::ArgumentBuffer arguments;
    const std::vector<webgpu::Commands> all =
        webgpu::Plan(gpu, std::move(recorder).finish(), arguments).commands();
    gpu.submit(all);
    gpu.wait();
    return all.size();
  };
  EXPECT_EQ(submissions(2, 1), 1);
  // Each has 268 MFLOP, so no two go together.
  EXPECT_EQ(submissions(5, 128), 5);
  // And this one 1,074.
  EXPECT_EQ(submissions(1, 512), 3);
}

TEST_F(WebGpuLimits, EveryFiniteF16KeepsItsValue) {
  const Array halves = Array::of(F16, 2, 0x7C00, [](int64_t sign, int64_t bits) {
    const auto size = static_cast<double>(bits < 0x400 ? bits : 0x400 + bits % 0x400);
    return std::ldexp(sign == 0 ? size : -size, std::max(static_cast<int>(bits / 0x400), 1) - 25);
  });
  Random random(5);
  const Array small = Array::random(random, F32, 4, 256, -0.02, 0.02);
  const std::vector<float> values(small.values.begin(), small.values.end());
  const PackedMatrix subnormal_scales = quantize(values, 4, 256, Format::Q6_K);
  // The baseline does without the device's own conversion.
  for (const Device& each : {device(), variant("baseline")}) {
    expect_matches_reference(each, [&](Stage& stage) -> Ops {
      const auto rounding = [](int64_t, int64_t) { return 0.02 * 0x1p-22; };
      return {WeightedSum{stage.in(halves), stage.out(Array::poison(F32, 2, 0x7C00))},
              WeightedSum{stage.in(halves, Placing::Misaligned),
                          stage.out(Array::poison(F32, 2, 0x7C00))},
              Embed{stage.device().load(subnormal_scales), stage.in(Array::indices({0, 1, 2, 3})),
                    stage.out(Array::poison(F32, 4, 256), Placing::Packed, rounding)}};
    });
  }
}

TEST_F(WebGpuLimits, APoolMustFitABinding) {
  Stage stage(tight());
  const Attention op = Batch({.sequences = {{1, 1000}}}).stage_on(stage, {}, {});
  EXPECT_TRUE(refuses([&] { stage.device().run(op); },
                      "keys spans 278528 bytes, but this WebGPU device binds at most 65536"));
}

TEST_F(WebGpuLimits, AGridHoldsMoreThanARowOfWorkgroups) {
  constexpr int64_t kRows = 65535 + 4;
  std::vector<float> values(3 * kRows);
  for (int64_t row = 0; row < kRows; ++row) values[3 * row + row % 3] = 1;
  const Buffer best = device().allocate(I32, 1, kRows);
  device().run(Argmax{to_device(device(), values, kRows), best});
  std::vector<int32_t> found(kRows);
  device().download(best, std::as_writable_bytes(std::span(found)));
  for (int64_t row = 0; row < kRows; ++row) ASSERT_EQ(found[row], row % 3) << row;
}

}  // namespace
}  // namespace packdot
