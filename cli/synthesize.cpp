// Models with real shapes and random weights, for benchmarks.
#include <algorithm>
#include <array>

#include "commands.h"
#include "core/check.h"
#include "core/names.h"
#include "io/recipe.h"
#include "io/tokenizer_keys.h"
#include "options.h"
#include "random_weights.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

struct Shape {
  std::string_view name;
  uint32_t layers;
  uint32_t width;
  uint32_t ffn_width;
  uint32_t heads;
  bool tied;
};

constexpr std::array<Shape, 2> kShapes = {{
    {"qwen3-8b", 36, 4096, 12288, 32, false},
    {"qwen3-1.7b", 28, 2048, 6144, 16, true},
}};
constexpr uint32_t kKvHeads = 8;
constexpr uint32_t kQwenHeadSize = 128;
constexpr uint32_t kVocabulary = 151936;
/// Longer than the real models', to let benchmarks go deep.
constexpr uint32_t kContext = 262144;

Metadata metadata_of(const Shape& shape) {
  Metadata metadata;
  metadata.set("general.architecture", std::string("qwen3"));
  metadata.set("general.name", fmt::format("{} with random weights", shape.name));
  metadata.set("qwen3.block_count", shape.layers);
  metadata.set("qwen3.context_length", kContext);
  metadata.set("qwen3.embedding_length", shape.width);
  metadata.set("qwen3.feed_forward_length", shape.ffn_width);
  metadata.set("qwen3.vocab_size", kVocabulary);
  metadata.set("qwen3.attention.head_count", shape.heads);
  metadata.set("qwen3.attention.head_count_kv", kKvHeads);
  metadata.set("qwen3.attention.key_length", kQwenHeadSize);
  metadata.set("qwen3.attention.value_length", kQwenHeadSize);
  metadata.set("qwen3.attention.layer_norm_rms_epsilon", 1e-6F);
  metadata.set("qwen3.rope.freq_base", 1e6F);
  metadata.set(tokenizer_keys::kModel, std::string("none"));
  return metadata;
}

/// Names and shapes, with no data.
std::vector<CheckpointTensor> tensors_of(const Shape& shape) {
  const int64_t width = shape.width;
  const int64_t queries = int64_t{shape.heads} * kQwenHeadSize;
  const int64_t keys = int64_t{kKvHeads} * kQwenHeadSize;
  std::vector<CheckpointTensor> tensors = {{"token_embd.weight", {kVocabulary, width}}};
  for (uint32_t layer = 0; layer < shape.layers; ++layer) {
    const auto add = [&](std::string_view name, std::vector<int64_t> extents) {
      tensors.push_back({fmt::format("blk.{}.{}.weight", layer, name), std::move(extents)});
    };
    add("attn_norm", {width});
    add("attn_q", {queries, width});
    add("attn_k", {keys, width});
    add("attn_v", {keys, width});
    add("attn_q_norm", {kQwenHeadSize});
    add("attn_k_norm", {kQwenHeadSize});
    add("attn_output", {width, queries});
    add("ffn_norm", {width});
    add("ffn_gate", {shape.ffn_width, width});
    add("ffn_up", {shape.ffn_width, width});
    add("ffn_down", {width, shape.ffn_width});
  }
  tensors.push_back({"output_norm.weight", {width}});
  if (!shape.tied) tensors.push_back({"output.weight", {kVocabulary, width}});
  return tensors;
}

}  // namespace

void synthesize_command(Arguments& arguments) {
  std::string name;
  std::string output;
  std::string type;
  int layers = 0;
  int threads = 0;
  arguments.add("SHAPE", &name, "qwen3-8b or qwen3-1.7b");
  arguments.add("OUT", &output, "The GGUF file to write");
  arguments.add("--type", &type, "q4_k_m, or one type for all matrices: q8_0, q4_k, ...")
      .required();
  arguments.add("--layers", &layers, "Layers (default: as in the real model)").range(1, 1024);
  add_threads(arguments, threads);
  arguments.parse();

  const auto* known = std::ranges::find(kShapes, lower_case(name), &Shape::name);
  check(known != kShapes.end(), "unknown shape '{}': choose qwen3-8b or qwen3-1.7b", name);
  Shape shape = *known;
  if (layers > 0) shape.layers = layers;

  const auto produce = [&](const CheckpointTensor& tensor, Format format) {
    return random_tensor(tensor, format, threads);
  };
  // Speed is compared type by type, so only a mix has more than one.
  Recipe(type, lower_case(type) != "q4_k_m")
      .apply({metadata_of(shape), tensors_of(shape)}, produce)
      .save(output, show_progress("writing"));
}

}  // namespace packdot::cli
