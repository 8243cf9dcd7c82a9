#include <algorithm>
#include <charconv>

#include "core/check.h"
#include "io/flux/parts.h"

namespace packdot::flux {
namespace {

constexpr std::string_view kLevels = "decoder.up_blocks.";

/// Parts of diffusers' names, and BFL's for them.
constexpr std::pair<std::string_view, std::string_view> kRenamings[] = {
    {".mid_block.resnets.0.", ".mid.block_1."},
    {".mid_block.resnets.1.", ".mid.block_2."},
    {".mid_block.attentions.0.", ".mid.attn_1."},
    {".group_norm.", ".norm."},
    {".to_q.", ".q."},
    {".to_k.", ".k."},
    {".to_v.", ".v."},
    {".to_out.0.", ".proj_out."},
    {".resnets.", ".block."},
    {".upsamplers.0.", ".upsample."},
    {".down_blocks.", ".down."},
    {".downsamplers.0.", ".downsample."},
    {".conv_shortcut.", ".nin_shortcut."},
    {".conv_norm_out.", ".norm_out."}};

/// The number after kLevels, or -1.
int level_of(std::string_view name) {
  int level = -1;
  if (name.starts_with(kLevels)) {
    std::from_chars(name.data() + kLevels.size(), name.data() + name.size(), level);
  }
  return level;
}

}  // namespace

Checkpoint with_vae_names(Checkpoint checkpoint) {
  std::vector<CheckpointTensor>& tensors = checkpoint.tensors;
  int last_level = 0;
  for (CheckpointTensor& tensor : tensors) {
    if (tensor.name.starts_with("post_quant_conv.")) tensor.name.insert(0, "decoder.");
    if (tensor.name.starts_with("quant_conv.")) tensor.name.insert(0, "encoder.");
    last_level = std::max(last_level, level_of(tensor.name));
  }
  std::erase_if(tensors, [](const CheckpointTensor& tensor) {
    return !tensor.name.starts_with("decoder.") && !tensor.name.starts_with("encoder.") &&
           !tensor.name.starts_with("bn.running_");
  });
  check(checkpoint.find("decoder.conv_in.weight") != nullptr,
        "this is not a VAE: it has no tensor decoder.conv_in.weight");
  check(checkpoint.find("bn.running_mean") != nullptr,
        "this is not the VAE of FLUX.2: it has no tensor bn.running_mean");
  for (CheckpointTensor& tensor : tensors) {
    std::string& name = tensor.name;
    if (const int level = level_of(name); level >= 0) {
      name.replace(0, name.find('.', kLevels.size()),
                   fmt::format("decoder.up.{}", last_level - level));
    }
    for (const auto& [diffusers, bfl] : kRenamings) {
      if (const size_t at = name.find(diffusers); at != name.npos)
        name.replace(at, diffusers.size(), bfl);
    }
    if (tensor.shape.size() == 2) tensor.shape.resize(4, 1);
  }
  return checkpoint;
}

}  // namespace packdot::flux
