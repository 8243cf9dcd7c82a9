// A language model's adapters, as PEFT saves them and as llama.cpp converts them.
#include <algorithm>

#include "families/declarations.h"
#include "io/adapter/files.h"
#include "io/adapter/targets.h"
#include "io/gguf_reader.h"
#include "io/hf_store.h"
#include "io/json_file.h"
#include "io/lora_file.h"
#include "io/safetensors.h"
#include "packdot/adapter.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

/// Every setting that is on could change the result, unless it is known not to.
void check_plain_lora(const Fields& settings) {
  const std::string kind = settings.text("peft_type");
  check(kind == "LORA", "peft_type {:.40} is not supported, only LORA", kind);
  const std::string bias = settings.text("bias", "none");
  check(bias == "none", "bias = {:.40} is not supported, only none", bias);
  if (const nlohmann::json* start = settings.find("init_lora_weights");
      start && start->is_string()) {
    check(*start == "gaussian" || *start == "eva" || *start == "orthogonal",
          "init_lora_weights = {:.40} is not supported, since it changes the base: have PEFT save "
          "the adapter as a plain LoRA",
          start->get<std::string>());
  }
  settings.number("lora_alpha");
  // The tensors tell which modules have which rank, and the rest concerns training.
  settings.ignore({"alpha_pattern",
                   "use_rslora",
                   "r",
                   "rank_pattern",
                   "target_modules",
                   "exclude_modules",
                   "layers_to_transform",
                   "layers_pattern",
                   "task_type",
                   "auto_mapping",
                   "peft_version",
                   "base_model_name_or_path",
                   "revision",
                   "inference_mode",
                   "lora_dropout",
                   "fan_in_fan_out",
                   "megatron_core",
                   "loftq_config",
                   "eva_config",
                   "corda_config",
                   "qalora_group_size",
                   "ensure_weight_tying",
                   "runtime_config"});
  for (const std::string& key : settings.unread()) {
    const nlohmann::json& value = *settings.find(key.c_str());
    check(value == false || (value.is_structured() && value.empty()),
          "{:.60} is not supported: packdot computes only plain LoRA and rsLoRA", key);
  }
}

/// They take no part in a pass over text.
bool is_of_other_modality(std::string_view name) {
  return std::ranges::any_of(std::array{".visual.", ".vision_", ".audio_", ".embed_vision.",
                                        ".embed_audio.", ".multi_modal_projector."},
                             [&](const char* part) { return name.find(part) != name.npos; });
}

void add_update(const AdapterTargets& targets, const std::string& name, const LoraModule& module,
                const auto& scale, Adapter& to) {
  about(name, [&] {
    const AdapterTargets::Module& target = targets.find(name);
    const auto [a, b] = module.fitting(target.rows, target.cols);
    targets.place(target, {a.lazy(), b.lazy(), scale(a.shape[0])}, to);
  });
}

Adapter read_peft(const fs::path& folder, float factor, const Checkpoint& base) {
  check(is_present(folder / peft::kConfig), "it has no {}", peft::kConfig);
  const nlohmann::json json = read_json_file(folder / peft::kConfig);
  const Fields settings(json);
  about(peft::kConfig, [&] { check_plain_lora(settings); });
  check(is_present(folder / peft::kWeights), "it has no {}{}", peft::kWeights,
        is_present(folder / peft::kPickle) ? ", and a pickle is not read" : "");
  std::vector<StoredTensor> tensors = read_safetensors(folder / peft::kWeights);
  std::erase_if(tensors, [](const StoredTensor& each) { return is_of_other_modality(each.name); });
  for (const StoredTensor& tensor : tensors) {
    check(tensor.name.find(".lora_embedding_") == std::string::npos,
          "tensor {}: LoRA on the embedding is not supported", tensor.name);
    check(!tensor.name.ends_with(".base_layer.weight"),
          "tensor {} would replace the model's own: save with save_embedding_layers=False",
          tensor.name);
  }
  const AdapterTargets targets(base, AdapterTargets::Names::Transformers);
  Adapter adapter = {.inputs = hold_inputs({folder / peft::kConfig, folder / peft::kWeights})};
  constexpr std::string_view kPrefixes[] = {"base_model.model."};
  for (const auto& entry : lora_modules(tensors, kPrefixes)) {
    const std::string& name = entry.first;
    const auto scale = [&](int64_t) { return entry.second.scale(name, settings, factor); };
    add_update(targets, text_name(name, name.starts_with("layers.")), entry.second, scale, adapter);
  }
  return adapter;
}

Adapter read_gguf_adapter(const fs::path& path, float factor, const Checkpoint& base) {
  const GgufFile file = read_gguf(path);
  check(file.metadata.text("general.type") == "adapter",
        "it is no adapter: its general.type does not say so");
  const auto architecture = [](const Metadata& of) {
    return of.text("general.architecture").value_or("none");
  };
  check(architecture(file.metadata) == architecture(base.metadata),
        "it was made for a {:.40} model, and this one is {:.40}", architecture(file.metadata),
        architecture(base.metadata));
  const Declarations settings(file.metadata, "adapter.");
  const std::string kind = settings.text("type", "none");
  check(kind == "lora", "adapter.type {:.40} is not supported, only lora", kind);
  const double alpha = settings.number("lora.alpha").value_or(0);
  check(std::isfinite(alpha * factor), "its scale is not finite");
  settings.ignore({"lora.task_name"});
  settings.expect_no_others();
  const AdapterTargets targets(base, AdapterTargets::Names::Gguf);
  Adapter adapter = {.inputs = hold_inputs({path})};
  const auto scale = [&](int64_t rank) {
    return alpha == 0 ? factor : static_cast<float>(factor * alpha / static_cast<double>(rank));
  };
  for (const auto& [name, module] : lora_modules(file.tensors, {}))
    add_update(targets, name, module, scale, adapter);
  return adapter;
}

}  // namespace

Adapter read_adapter(const Lora& lora, const Checkpoint& base) {
  fs::path path = lora.path;
  check(is_present(path), "cannot read the adapter {}: no such file or folder", path.string());
  // Either file of a PEFT folder stands for it.
  if (path.filename() == peft::kWeights || path.filename() == peft::kConfig)
    path = fs::absolute(path).parent_path();
  const bool folder = fs::is_directory(path);
  Adapter adapter = about("the adapter " + path.string(), [&] {
    return folder ? read_peft(path, lora.scale, base) : read_gguf_adapter(path, lora.scale, base);
  });
  path = fs::absolute(path).lexically_normal();
  adapter.name =
      folder ? (path.has_filename() ? path : path.parent_path()).filename() : path.stem();
  return adapter;
}

}  // namespace packdot
