#include "io/flux/single_file.h"

#include <algorithm>

#include "io/hf_tensors.h"
#include "io/quantized/import.h"
#include "io/tokenizer_keys.h"

namespace packdot::flux {
namespace {

constexpr std::string_view kFp8Type = "f8_e4m3";

/// With the names that Hugging Face folders have for the scales of FP8. ComfyUI's marks of a
/// quantised file or layer say no more than the types do.
StoredTensors read_single_file(const std::filesystem::path& path) {
  StoredTensors tensors;
  for (StoredTensor& tensor : read_safetensors(path)) {
    std::string& name = tensor.name;
    if (name.ends_with("scaled_fp8") || name.ends_with(".comfy_quant") ||
        name.ends_with(".scale_input"))
      continue;
    if (name.ends_with(".scale_weight")) name.replace(name.rfind('.'), name.npos, ".weight_scale");
    check(tensors.emplace(name, tensor).second, "{}: tensor {} is there under two names",
          path.string(), name);
  }
  return tensors;
}

nlohmann::json qwen3_config(const StoredTensors& stored) {
  const auto extent = [&](const std::string& name, size_t axis) {
    const auto found = stored.find(fmt::format("model.{}.weight", name));
    check(
        found != stored.end() && axis < found->second.shape.size() && found->second.shape[axis] > 0,
        "this is not a Qwen3 text encoder: it has no tensor model.{}.weight", name);
    return found->second.shape[axis];
  };
  int layers = 0;
  while (stored.contains(fmt::format("model.layers.{}.input_layernorm.weight", layers))) ++layers;
  const int64_t head_size = extent("layers.0.self_attn.q_norm", 0);
  nlohmann::json config = {
      {"model_type", "qwen3"},
      {"architectures", {"Qwen3ForCausalLM"}},
      {"vocab_size", extent("embed_tokens", 0)},
      {"hidden_size", extent("embed_tokens", 1)},
      {"intermediate_size", extent("layers.0.mlp.up_proj", 0)},
      {"num_hidden_layers", layers},
      {"head_dim", head_size},
      {"num_attention_heads", extent("layers.0.self_attn.q_proj", 0) / head_size},
      {"num_key_value_heads", extent("layers.0.self_attn.k_proj", 0) / head_size},
      {"tie_word_embeddings", true},
      // These three are those of the encoder that klein was trained with.
      {"rope_theta", 1e6},
      {"rms_norm_eps", 1e-6},
      {"max_position_embeddings", 40960}};
  if (std::ranges::any_of(stored, [](const auto& entry) { return entry.second.type == kFp8Type; }))
    config["quantization_config"] = {{"quant_method", "fp8"}};
  return config;
}

}  // namespace

Checkpoint open_single_file(const std::filesystem::path& path) {
  StoredTensors stored = read_single_file(path);
  Checkpoint checkpoint;
  // Some files are merely cast to FP8, their norms too.
  std::erase_if(stored, [&](auto& entry) {
    StoredTensor tensor = entry.second;
    if (tensor.type != kFp8Type || stored.contains(entry.first + "_scale")) return false;
    tensor.format = Format::F8_E4M3;
    checkpoint.tensors.push_back(tensor.lazy());
    return true;
  });
  quantized::Settings fp8;
  fp8.method = quantized::Method::Fp8;
  const auto scaled = about(path.string(), [&] { return quantized::take_matrices(fp8, stored); });
  for (const auto& [name, tensor] : scaled) checkpoint.tensors.push_back(tensor);
  for (const auto& [name, tensor] : stored) checkpoint.tensors.push_back(tensor.lazy());
  return checkpoint;
}

Checkpoint open_single_text_encoder(const std::filesystem::path& path) {
  StoredTensors stored = read_single_file(path);
  std::erase_if(stored, [](const auto& entry) { return entry.first.starts_with("lm_head."); });
  return about(path.string(), [&] {
    HfConfig config(qwen3_config(stored));
    Checkpoint checkpoint = {.tensors = import_hf_tensors(config, stored)};
    checkpoint.metadata = config.metadata;
    checkpoint.metadata.set(tokenizer_keys::kModel, std::string("none"));
    return checkpoint;
  });
}

}  // namespace packdot::flux
