#include "models/flux/vae_shapes.h"

#include <utility>

#include "core/check.h"
#include "io/flux/parts.h"
#include "models/flux/shapes.h"
#include "models/tensor_index.h"
#include "ops/op.h"

namespace packdot::flux {
namespace {

constexpr int kMostVaeLevels = 4;

std::string prefix_of(VaeHalf half) { return half == VaeHalf::Decoder ? "decoder" : "encoder"; }

std::string levels_prefix(VaeHalf half) {
  return half == VaeHalf::Decoder ? "decoder.up." : "encoder.down.";
}

/// Files count the levels from the finest.
std::string level_name(const VaeConfig& config, int level) {
  return levels_prefix(config.half) + std::to_string(config.levels() - 1 - level);
}

}  // namespace

std::vector<VaeLayer> vae_layers(const VaeConfig& config) {
  using enum VaeLayer::Kind;
  const bool decodes = config.half == VaeHalf::Decoder;
  const std::string half = prefix_of(config.half);
  const int finest = config.levels() - 1;
  std::vector<VaeLayer> layers;
  int64_t width = decodes ? config.latent_channels : 3;
  const auto add = [&](VaeLayer::Kind kind, const std::string& name, int64_t outputs, int level) {
    layers.push_back({kind, name, std::exchange(width, outputs), outputs, level});
  };
  const auto add_middle = [&] {
    add(Residual, half + ".mid.block_1", width, 0);
    add(Attention, half + ".mid.attn_1", width, 0);
    add(Residual, half + ".mid.block_2", width, 0);
  };
  const auto add_blocks = [&](int level) {
    for (int i = 0; i < config.blocks; ++i)
      add(Residual, fmt::format("{}.block.{}", level_name(config, level), i), config.widths[level],
          level);
  };

  if (decodes) {
    add(Pointwise, "decoder.post_quant_conv", width, 0);
    add(Input, "decoder.conv_in", config.widths.front(), 0);
    add_middle();
    for (int level = 0; level <= finest; ++level) {
      if (level > 0) add(Upsample, level_name(config, level - 1) + ".upsample.conv", width, level);
      add_blocks(level);
    }
    add(Output, half, 3, finest);
    return layers;
  }
  add(Input, "encoder.conv_in", config.widths.back(), finest);
  for (int level = finest; level >= 0; --level) {
    add_blocks(level);
    if (level > 0) add(Downsample, level_name(config, level) + ".downsample.conv", width, level);
  }
  add_middle();
  // A mean, and the logarithm of a variance.
  add(Output, half, int64_t{2} * config.latent_channels, 0);
  add(Pointwise, "encoder.quant_conv", width, 0);
  return layers;
}

std::vector<CheckpointTensor> vae_tensors(const VaeConfig& config) {
  using enum VaeLayer::Kind;
  const int64_t token = int64_t{4} * config.latent_channels;
  std::vector<CheckpointTensor> tensors = {{"bn.running_mean", {token}},
                                           {"bn.running_var", {token}}};
  const auto add = [&](const std::string& name, const std::vector<int64_t>& shape) {
    tensors.push_back({name + ".weight", shape});
    tensors.push_back({name + ".bias", {shape[0]}});
  };
  for (const auto& [kind, name, inputs, outputs, level] : vae_layers(config)) {
    if (kind == Residual) {
      add(name + ".norm1", {inputs});
      add(name + ".conv1", {outputs, inputs, 3, 3});
      add(name + ".norm2", {outputs});
      add(name + ".conv2", {outputs, outputs, 3, 3});
      if (outputs != inputs) add(name + ".nin_shortcut", {outputs, inputs, 1, 1});
    } else if (kind == Attention) {
      add(name + ".norm", {inputs});
      for (const char* part : {".q", ".k", ".v", ".proj_out"})
        add(name + part, {outputs, inputs, 1, 1});
    } else if (kind == Output) {
      add(name + ".norm_out", {inputs});
      add(name + ".conv_out", {outputs, inputs, 3, 3});
    } else {
      const int64_t side = kind == Pointwise ? 1 : 3;
      add(name, {outputs, inputs, side, side});
    }
  }
  return tensors;
}

bool has_vae_encoder(const Checkpoint& checkpoint) {
  return checkpoint.find("encoder.conv_in.weight") != nullptr;
}

VaeConfig vae_config(const Checkpoint& checkpoint, VaeHalf half) {
  check(half == VaeHalf::Decoder || has_vae_encoder(checkpoint),
        "its file has only the decoder, and a picture as input needs the encoder");
  TensorIndex index(checkpoint);
  VaeConfig config = {.latent_channels = index.extent("bn.running_mean", 1, 0) / 4, .half = half};
  config.widths.resize(count_of(checkpoint, levels_prefix(half)));
  check(config.levels() >= 1 && config.levels() <= kMostVaeLevels,
        "the VAE has {} levels, not 1 to {}", config.levels(), kMostVaeLevels);
  config.blocks = count_of(checkpoint, levels_prefix(half) + "0.block.");
  const int64_t groups = checkpoint.metadata.integer(kNormGroupsKey).value_or(config.groups);
  for (int level = 0; level < config.levels(); ++level) {
    const int width = index.extent(level_name(config, level) + ".block.0.conv1.weight", 4, 0);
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
  index.skip(half == VaeHalf::Decoder ? "encoder." : "decoder.");
  index.expect_no_others(fmt::format("the {} of FLUX.2's VAE", prefix_of(half)));
  return config;
}

}  // namespace packdot::flux
