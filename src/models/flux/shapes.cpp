#include "models/flux/shapes.h"

#include <algorithm>

#include "core/check.h"
#include "io/flux/parts.h"
#include "models/tensor_index.h"
#include "ops/op.h"

namespace packdot::flux {

int count_of(const Checkpoint& checkpoint, std::string_view before) {
  for (int count = 0;; ++count) {
    const std::string prefix = fmt::format("{}{}.", before, count);
    const auto is_under = [&](const CheckpointTensor& t) { return t.name.starts_with(prefix); };
    if (std::ranges::none_of(checkpoint.tensors, is_under)) return count;
  }
}

std::vector<CheckpointTensor> transformer_tensors(const DenoiserConfig& config) {
  const int64_t d = config.width;
  const int64_t f = config.mlp_width;
  std::vector<CheckpointTensor> tensors;
  const auto matrix = [&](const std::string& name, int64_t rows, int64_t cols) {
    tensors.push_back({name + ".weight", {rows, cols}});
  };
  const auto norms = [&](const std::string& name) {
    tensors.push_back({name + ".query_norm.scale", {config.head_size}});
    tensors.push_back({name + ".key_norm.scale", {config.head_size}});
  };
  matrix("img_in", d, config.latent_channels);
  matrix("txt_in", d, config.context_width);
  matrix("time_in.in_layer", d, config.time_channels);
  matrix("time_in.out_layer", d, d);
  matrix("double_stream_modulation_img.lin", 6 * d, d);
  matrix("double_stream_modulation_txt.lin", 6 * d, d);
  matrix("single_stream_modulation.lin", 3 * d, d);
  for (int i = 0; i < config.double_blocks; ++i) {
    for (const char* kind : {"img", "txt"}) {
      const std::string stream = fmt::format("double_blocks.{}.{}", i, kind);
      matrix(stream + "_attn.qkv", 3 * d, d);
      norms(stream + "_attn.norm");
      matrix(stream + "_attn.proj", d, d);
      matrix(stream + "_mlp.0", 2 * f, d);
      matrix(stream + "_mlp.2", d, f);
    }
  }
  for (int i = 0; i < config.single_blocks; ++i) {
    const std::string block = fmt::format("single_blocks.{}", i);
    matrix(block + ".linear1", 3 * d + 2 * f, d);
    norms(block + ".norm");
    matrix(block + ".linear2", d, d + f);
  }
  matrix("final_layer.adaLN_modulation.1", 2 * d, d);
  matrix("final_layer.linear", config.latent_channels, d);
  return tensors;
}

DenoiserConfig transformer_config(const Checkpoint& checkpoint) {
  TensorIndex index(checkpoint);
  const DenoiserConfig config = {
      .width = index.extent("img_in.weight", 2, 0),
      .head_size = index.extent("double_blocks.0.img_attn.norm.query_norm.scale", 1, 0),
      .mlp_width = index.extent("double_blocks.0.img_mlp.2.weight", 2, 1),
      .double_blocks = count_of(checkpoint, "double_blocks."),
      .single_blocks = count_of(checkpoint, "single_blocks."),
      .latent_channels = index.extent("img_in.weight", 2, 1),
      .context_width = index.extent("txt_in.weight", 2, 1),
      .time_channels = index.extent("time_in.in_layer.weight", 2, 1),
      .distilled = checkpoint.metadata.boolean(kDistilledKey).value_or(true)};
  check(config.head_size % (2 * kRopeAxes) == 0 && config.head_size <= kMaxHeadSize &&
            config.width % config.head_size == 0,
        "the head size, {}, must be a multiple of {} up to {} that divides the width, {}",
        config.head_size, 2 * kRopeAxes, kMaxHeadSize, config.width);
  check(config.time_channels % 2 == 0, "the time embedding cannot have {} channels",
        config.time_channels);
  for (const CheckpointTensor& tensor : transformer_tensors(config)) {
    index.take(tensor.name, tensor.shape);
    if (index.has(tensor.name + kInt8Copy)) index.take(tensor.name + kInt8Copy, tensor.shape);
  }
  index.expect_no_others(fmt::format("a FLUX.2 transformer of {} double and {} single blocks",
                                     config.double_blocks, config.single_blocks));
  return config;
}

}  // namespace packdot::flux
