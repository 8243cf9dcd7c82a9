#include "packdot/quantize.h"

#include <fmt/format.h>

#include <cmath>

#include "support/refusal.h"

namespace packdot {
namespace {

CheckpointTensor dense(const std::string& name, const std::vector<int64_t>& shape) {
  PackedMatrix matrix =
      random_matrix(Format::BF16, shape.size() == 1 ? 1 : shape[0], shape.back(), 1);
  return {name, shape, "bf16", matrix.nbytes(), [matrix] { return matrix; }};
}

Checkpoint llama(uint32_t layers) {
  Checkpoint model;
  model.metadata.set("general.architecture", std::string("llama"));
  model.metadata.set("llama.block_count", layers);
  model.metadata.set("llama.attention.head_count", uint32_t{64});
  model.metadata.set("llama.attention.head_count_kv", uint32_t{8});
  model.tensors = {dense("token_embd.weight", {2, 256}), dense("output_norm.weight", {256})};
  for (uint32_t layer = 0; layer < layers; ++layer) {
    for (const char* part : {"attn_q", "attn_v", "ffn_down"}) {
      model.tensors.push_back(dense(fmt::format("blk.{}.{}.weight", layer, part), {2, 256}));
    }
  }
  return model;
}

/// One digit a layer: the bits of that part's K-quant.
std::string bits_of(const Checkpoint& model, std::string_view part) {
  std::string bits;
  for (const CheckpointTensor& tensor : model.tensors) {
    if (tensor.name.find(part) != std::string::npos) bits += tensor.type[1];
  }
  return bits;
}

TEST(Quantize, TheMixFavoursTheOutputAndSomeLayers) {
  Checkpoint source = llama(16);
  const Checkpoint tied = quantize(source, "Q4_k_M");
  EXPECT_EQ(bits_of(tied, "attn_q"), "4444444444444444");
  EXPECT_EQ(bits_of(tied, "attn_v"), "6644644644644666");
  EXPECT_EQ(bits_of(tied, "ffn_down"), "6644644644644666");
  EXPECT_EQ(tied.find("token_embd.weight")->type, "q6_k");
  EXPECT_EQ(tied.find("output_norm.weight")->type, "f32");
  EXPECT_EQ(tied.metadata.integer("general.file_type"), 15);
  EXPECT_EQ(tied.metadata.integer("general.quantization_version"), 2);

  source.tensors.push_back(dense("output.weight", {2, 256}));
  const Checkpoint separate = quantize(source, "q4_k_m");
  EXPECT_EQ(separate.find("token_embd.weight")->type, "q4_k");
  EXPECT_EQ(separate.find("output.weight")->type, "q6_k");

  const Checkpoint large = quantize(llama(80), "q4_k_m");
  EXPECT_EQ(bits_of(large, "attn_v").substr(9, 4), "6556");
  EXPECT_EQ(bits_of(large, "ffn_down").substr(9, 4), "6446");
}

TEST(Quantize, TheFirstPatternThatMatchesGivesTheFormat) {
  const Checkpoint source = llama(4);
  const Checkpoint result =
      quantize(source, "q3_k_s", {.tensor_types = {R"(blk\.[12]\.attn_v=Q6_K)", "attn_v=q5_k"}});
  EXPECT_EQ(bits_of(result, "attn_v"), "5665");
  EXPECT_EQ(bits_of(result, "attn_q"), "3333");
  for (const auto& [rule, cause] :
       std::vector<std::pair<std::string, const char*>>{{"attn_v", "PATTERN=FORMAT"},
                                                        {"(=q8_0", "regular expression"},
                                                        {"attn_v=q9", "'q9'"},
                                                        {"norm=q8_0", "matches no matrix"}}) {
    EXPECT_TRUE(
        refuses([&, rule = rule] { quantize(source, "q4_k", {.tensor_types = {rule}}); }, cause));
  }
}

TEST(Quantize, TheLabelSaysWhatIsInTheFile) {
  const auto label = [](const char* type, const QuantizeOptions& options = {}) {
    return quantize(llama(4), type, options).metadata.integer("general.file_type");
  };
  EXPECT_EQ(label("q2_k"), 10);
  EXPECT_EQ(label("q3_k_l"), 13);
  EXPECT_EQ(label("q3_k_l", {.tensor_types = {"token_embd=q8_0"}}), 13);
  // Without its wider matrices a mix is nearest to the small one, and past half it is another.
  EXPECT_EQ(label("q2_k", {.pure = true}), 21);
  EXPECT_EQ(label("q5_k_m", {.pure = true}), 16);
  EXPECT_EQ(label("q4_k_m", {.tensor_types = {"attn=q8_0"}}), 7);
  EXPECT_EQ(bits_of(quantize(llama(4), "q2_k", {.pure = true}), "ffn_down"), "2222");
}

TEST(Quantize, RowsThatAreNotWholeBlocksFallBack) {
  const Checkpoint source{{}, {dense("a", {2, 96}), dense("b", {2, 100})}};
  for (const auto& [type, fallback] :
       std::vector<std::pair<const char*, const char*>>{{"q2_k", "q4_0"},
                                                        {"q3_k", "q4_0"},
                                                        {"tq1_0", "q4_0"},
                                                        {"tq2_0", "q4_0"},
                                                        {"q4_k", "q5_0"},
                                                        {"q5_k", "q5_1"},
                                                        {"q6_k", "q8_0"},
                                                        {"iq4_xs", "iq4_nl"},
                                                        {"q4_1", "q4_1"}}) {
    const Checkpoint result = quantize(source, type, {.force = true});
    EXPECT_EQ(result.tensors[0].type, fallback);
    EXPECT_EQ(result.tensors[1].type, "f16");
  }
}

TEST(Quantize, RequantisingTakesATensorsScaleIntoItsWeights) {
  const Checkpoint scaled = quantize({{}, {dense("a.weight", {2, 256})}}, "nvfp4");
  ASSERT_NE(scaled.find("a.scale"), nullptr);
  const Checkpoint floats = quantize(scaled, "f32");
  ASSERT_EQ(floats.tensors.size(), 1);
  EXPECT_EQ(floats.tensors[0].read().multiplier, 1);
  EXPECT_EQ(dequantize(floats.tensors[0].read()), dequantize(scaled.tensors[0].read()));
}

TEST(Quantize, EachTensorIsWhatItsEntrySays) {
  const Checkpoint source{{}, {dense("w", {3, 256})}};
  const QuantizeOptions options{.group = 64, .force = true};
  for (const FormatInfo& info : all_formats()) {
    if (info.read_only) {
      EXPECT_TRUE(refuses([&] { quantize(source, info.name, options); }, "does not quantise"));
      continue;
    }
    const CheckpointTensor tensor = quantize(source, info.name, options).tensors[0];
    const PackedMatrix matrix = tensor.read();
    EXPECT_EQ(tensor.type, info.name);
    EXPECT_EQ(tensor.nbytes, matrix.nbytes()) << info.name;
    EXPECT_EQ(dequantize(matrix),
              dequantize(quantize(source.tensors[0].read(), info.format, options)));
  }
}

TEST(Quantize, AMultiplierGoesIntoTheNewCodes) {
  const std::vector<float> values = {1, 2};
  PackedMatrix matrix = quantize(values, 1, 2, Format::F32);
  matrix.multiplier = 4;
  const Checkpoint source{{}, {{"x.weight", {1, 2}, "f32", 8, [=] { return matrix; }}}};
  const PackedMatrix result = quantize(source, "f16").tensors[0].read();
  EXPECT_EQ(result.multiplier, 1);
  EXPECT_EQ(dequantize(result), (std::vector<float>{4, 8}));
}

TEST(Quantize, RefusalsNameTheTypeOrTheTensor) {
  EXPECT_TRUE(refuses([] { quantize(Checkpoint(), "q6_k_m"); }, "q6_k_m"));
  const std::vector<float> values(32, NAN);
  PackedMatrix matrix{.rows = 1, .cols = 32, .data = std::as_bytes(std::span(values))};
  const Checkpoint source{{}, {{"w", {1, 32}, "f32", 128, [&] { return matrix; }}}};
  EXPECT_TRUE(refuses(quantize(source, "q8_0").tensors[0].read, "tensor w"));
}

}  // namespace
}  // namespace packdot
