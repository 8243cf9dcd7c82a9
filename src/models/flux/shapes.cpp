#include "models/flux/shapes.h"

#include <algorithm>

#include "core/check.h"
#include "io/flux/parts.h"
#include "models/tensor_index.h"
#include "ops/op.h"

namespace packdot::flux {
namespace {

/// How many numbers from 0 on follow `before` in the names of tensors.
int count_of(const Checkpoint& checkpoint, std::string_view before) {
  for (int count = 0;; ++count) {
    const std::string prefix = fmt::format("{}{}.", before, count);
    const auto is_under = [&](const CheckpointTensor& t) { return t.name.starts_with(prefix); };
    if (std::ranges::none_of(checkpoint.tensors, is_under)) return count;
  }
}

}  // namespace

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

std::string VaeConfig::level_name(int level) const {
  return fmt::format("decoder.up.{}", levels() - 1 - level);
}

std::vector<CheckpointTensor> vae_tensors(const VaeConfig& config) {
  const int64_t latent = config.latent_channels;
  std::vector<CheckpointTensor> tensors = {{"bn.running_mean", {4 * latent}},
                                           {"bn.running_var", {4 * latent}}};
  const auto layer = [&](const std::string& name, const std::vector<int64_t>& shape) {
    tensors.push_back({name + ".weight", shape});
    tensors.push_back({name + ".bias", {shape[0]}});
  };
  int64_t width = config.widths.front();
  const auto block = [&](const std::string& name, int64_t outputs) {
    layer(name + ".norm1", {width});
    layer(name + ".conv1", {outputs, width, 3, 3});
    layer(name + ".norm2", {outputs});
    layer(name + ".conv2", {outputs, outputs, 3, 3});
    if (outputs != width) layer(name + ".nin_shortcut", {outputs, width, 1, 1});
    width = outputs;
  };
  layer("decoder.post_quant_conv", {latent, latent, 1, 1});
  layer("decoder.conv_in", {width, latent, 3, 3});
  block("decoder.mid.block_1", width);
  layer("decoder.mid.attn_1.norm", {width});
  for (const char* name : {"q", "k", "v", "proj_out"}) {
    layer(fmt::format("decoder.mid.attn_1.{}", name), {width, width, 1, 1});
  }
  block("decoder.mid.block_2", width);
  for (int level = 0; level < config.levels(); ++level) {
    const std::string name = config.level_name(level);
    for (int i = 0; i < config.blocks; ++i)
      block(fmt::format("{}.block.{}", name, i), config.widths[level]);
    if (level + 1 < config.levels()) layer(name + ".upsample.conv", {width, width, 3, 3});
  }
  layer("decoder.norm_out", {width});
  layer("decoder.conv_out", {3, width, 3, 3});
  return tensors;
}

VaeConfig vae_config(const Checkpoint& checkpoint) {
  constexpr int kMostLevels = 4;
  TensorIndex index(checkpoint);
  VaeConfig config;
  config.latent_channels = index.extent("decoder.conv_in.weight", 4, 1);
  config.widths.resize(count_of(checkpoint, "decoder.up."));
  check(config.levels() >= 1 && config.levels() <= kMostLevels,
        "the VAE has {} levels, not 1 to {}", config.levels(), kMostLevels);
  config.blocks = count_of(checkpoint, "decoder.up.0.block.");
  const int64_t groups = checkpoint.metadata.integer(kNormGroupsKey).value_or(config.groups);
  for (int level = 0; level < config.levels(); ++level) {
    const int width = index.extent(config.level_name(level) + ".block.0.conv1.weight", 4, 0);
    check(groups > 0 && width % groups == 0, "the VAE's {} channels do not make {} groups", width,
          groups);
    config.widths[level] = width;
  }
  config.groups = static_cast<int>(groups);
  config.latent_eps =
      static_cast<float>(checkpoint.metadata.real(kLatentEpsKey).value_or(config.latent_eps));
  check(config.widths.front() <= kMaxWideHeadSize, "the VAE is {} wide, and the limit is {}",
        config.widths.front(), kMaxWideHeadSize);
  for (const CheckpointTensor& tensor : vae_tensors(config)) index.take(tensor.name, tensor.shape);
  index.expect_no_others("the decoder of FLUX.2's VAE");
  return config;
}

}  // namespace packdot::flux
