#include <algorithm>
#include <array>
#include <map>

#include "core/check.h"
#include "io/flux/parts.h"
#include "io/input_file.h"

namespace packdot::flux {
namespace {

struct Renaming {
  std::string_view diffusers;
  std::string_view bfl;
};

constexpr Renaming kOuter[] = {
    {"x_embedder", "img_in"},
    {"context_embedder", "txt_in"},
    {"time_guidance_embed.timestep_embedder.linear_1", "time_in.in_layer"},
    {"time_guidance_embed.timestep_embedder.linear_2", "time_in.out_layer"},
    {"double_stream_modulation_img.linear", "double_stream_modulation_img.lin"},
    {"double_stream_modulation_txt.linear", "double_stream_modulation_txt.lin"},
    {"single_stream_modulation.linear", "single_stream_modulation.lin"},
    {"proj_out", "final_layer.linear"}};
constexpr Renaming kDouble[] = {{"attn.norm_q", "img_attn.norm.query_norm"},
                                {"attn.norm_k", "img_attn.norm.key_norm"},
                                {"attn.norm_added_q", "txt_attn.norm.query_norm"},
                                {"attn.norm_added_k", "txt_attn.norm.key_norm"},
                                {"attn.to_out.0", "img_attn.proj"},
                                {"attn.to_add_out", "txt_attn.proj"},
                                {"ff.linear_in", "img_mlp.0"},
                                {"ff.linear_out", "img_mlp.2"},
                                {"ff_context.linear_in", "txt_mlp.0"},
                                {"ff_context.linear_out", "txt_mlp.2"}};
constexpr Renaming kSingle[] = {{"attn.to_qkv_mlp_proj", "linear1"},
                                {"attn.to_out", "linear2"},
                                {"attn.norm_q", "norm.query_norm"},
                                {"attn.norm_k", "norm.key_norm"}};

/// diffusers has the scale before the shift.
constexpr Renaming kSwapped = {"norm_out.linear", "final_layer.adaLN_modulation.1"};
/// In a double block. The question mark stands for q, k and v.
constexpr Renaming kStacked[] = {{"attn.to_?", "img_attn.qkv"},
                                 {"attn.add_?_proj", "txt_attn.qkv"}};

std::vector<std::string> stacked_names(const std::string& block, const Renaming& renaming) {
  std::vector<std::string> names;
  for (const char letter : {'q', 'k', 'v'})
    std::ranges::replace(names.emplace_back(block + std::string(renaming.diffusers)), '?', letter);
  return names;
}

/// Tensors on their way to BFL's names. What is left over is for the model to refuse.
class Renamer {
 public:
  explicit Renamer(std::vector<CheckpointTensor> tensors) {
    const auto prefixed = [](const CheckpointTensor& t) {
      return t.name.starts_with(kDiffusionPrefix);
    };
    // A file with the prefix may hold the other parts too.
    const bool among_others = std::ranges::any_of(tensors, prefixed);
    for (CheckpointTensor& tensor : tensors) {
      if (among_others && !prefixed(tensor)) continue;
      if (among_others) tensor.name.erase(0, kDiffusionPrefix.size());
      add(std::move(tensor));
    }
  }

  bool has_any(const std::string& prefix) const {
    const auto next = tensors_.lower_bound(prefix);
    return next != tensors_.end() && next->first.starts_with(prefix);
  }

  void convert_from_diffusers() {
    move_all(kOuter, "", "");
    swap_halves(fmt::format("{}.weight", kSwapped.diffusers),
                fmt::format("{}.weight", kSwapped.bfl));
    for (int i = 0; has_any(fmt::format("transformer_blocks.{}.", i)); ++i) {
      const std::string from = fmt::format("transformer_blocks.{}.", i);
      const std::string to = fmt::format("double_blocks.{}.", i);
      move_all(kDouble, from, to);
      for (const Renaming& each : kStacked)
        stack(stacked_names(from, each), fmt::format("{}{}.weight", to, each.bfl));
    }
    for (int i = 0; has_any(fmt::format("single_transformer_blocks.{}.", i)); ++i) {
      move_all(kSingle, fmt::format("single_transformer_blocks.{}.", i),
               fmt::format("single_blocks.{}.", i));
    }
  }

  std::vector<CheckpointTensor> finish() && {
    std::vector<CheckpointTensor> result;
    for (auto& [name, tensor] : tensors_) {
      if (name.ends_with("_norm.weight")) tensor.name.replace(name.rfind('.'), name.npos, ".scale");
      result.push_back(std::move(tensor));
    }
    return result;
  }

 private:
  void add(CheckpointTensor tensor) {
    // Norms come under either ending, so they are kept under one until the end.
    if (tensor.name.ends_with(".scale") && tensor.name.find("norm") != std::string::npos) {
      tensor.name.replace(tensor.name.rfind('.'), std::string::npos, ".weight");
    }
    const std::string name = tensor.name;
    check(tensors_.emplace(name, std::move(tensor)).second, "tensor {} is there twice", name);
  }

  CheckpointTensor take(const std::string& name) {
    auto node = tensors_.extract(name);
    check(!node.empty(), "the model has no tensor {}", name);
    return std::move(node.mapped());
  }

  void move_all(std::span<const Renaming> names, const std::string& from, const std::string& to) {
    for (const auto& [diffusers, bfl] : names) {
      CheckpointTensor tensor = take(fmt::format("{}{}.weight", from, diffusers));
      tensor.name = fmt::format("{}{}.weight", to, bfl);
      add(std::move(tensor));
    }
  }

  void swap_halves(const std::string& from, const std::string& to) {
    CheckpointTensor tensor = take(from);
    check(tensor.shape.size() == 2 && tensor.shape[0] > 0 && tensor.shape[0] % 2 == 0,
          "tensor {} must be a matrix with an even number of rows", from);
    tensor.name = to;
    tensor.read = [read = std::move(tensor.read)] {
      const PackedMatrix whole = read();
      const int64_t half = whole.rows / 2;
      return stack_rows(std::array{slice_rows(whole, half, half), slice_rows(whole, 0, half)});
    };
    add(std::move(tensor));
  }

  void stack(const std::vector<std::string>& names, const std::string& to) {
    std::vector<CheckpointTensor> parts;
    for (const std::string& name : names) {
      parts.push_back(take(name + ".weight"));
      const CheckpointTensor& part = parts.back();
      check(part.shape.size() == 2 && part.shape == parts[0].shape && part.type == parts[0].type,
            "tensor {} must be a matrix of the same shape and type as {}", part.name,
            parts[0].name);
    }
    const CheckpointTensor& q = parts[0];
    add({to, {3 * q.shape[0], q.shape[1]}, q.type, 3 * q.nbytes, [parts] {
           return stack_rows(std::array{parts[0].read(), parts[1].read(), parts[2].read()});
         }});
  }

  std::map<std::string, CheckpointTensor> tensors_;
};

}  // namespace

DiffusersNames diffusers_names(std::string_view name) {
  if (name == kSwapped.bfl) return {{std::string(kSwapped.diffusers)}, true};
  std::span<const Renaming> renamings = kOuter;
  std::string block;
  if (is_in_block(name)) {
    const bool single = name.starts_with("single_");
    const size_t number = name.find('.');
    const size_t rest = name.find('.', number + 1) + 1;
    block = fmt::format("{}transformer_blocks{}", single ? "single_" : "",
                        name.substr(number, rest - number));
    name.remove_prefix(rest);
    renamings = single ? std::span<const Renaming>(kSingle) : kDouble;
  }
  for (const Renaming& each : kStacked) {
    if (each.bfl == name) return {stacked_names(block, each)};
  }
  for (const Renaming& each : renamings) {
    if (each.bfl == name) return {{block + std::string(each.diffusers)}};
  }
  return {};
}

Checkpoint with_transformer_names(Checkpoint checkpoint) {
  Renamer tensors(std::move(checkpoint.tensors));
  // Converters label both generations "flux", but only the first has a modulation in each block.
  check(!tensors.has_any("double_blocks.0.img_mod.") &&
            !tensors.has_any("transformer_blocks.0.norm1.linear."),
        kFirstGeneration);
  check(!tensors.has_any("guidance_in.") &&
            !tensors.has_any("time_guidance_embed.guidance_embedder."),
        "this model has a guidance embedder, as FLUX.2 dev does; only FLUX.2 klein is supported");
  check(
      tensors.has_any("double_stream_modulation_") || tensors.has_any("single_stream_modulation."),
      "this is not a FLUX.2 transformer: it has no tensor double_stream_modulation_img.lin.weight");
  if (tensors.has_any("transformer_blocks.")) tensors.convert_from_diffusers();
  checkpoint.tensors = std::move(tensors).finish();
  checkpoint.metadata.set("general.architecture", std::string("flux"));
  return checkpoint;
}

}  // namespace packdot::flux
