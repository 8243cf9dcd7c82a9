#include "io/flux/parts.h"

#include <algorithm>

#include "core/json_fields.h"
#include "io/convert.h"
#include "io/flux/single_file.h"
#include "io/hf_folder.h"
#include "io/inputs.h"
#include "io/json_file.h"
#include "io/safetensors.h"
#include "io/tokenizer_choice.h"
#include "io/tokenizer_keys.h"
#include "packdot/quantize.h"

namespace packdot {
namespace flux {
namespace {

namespace fs = std::filesystem;

bool holds(const fs::path& folder, const std::string& file) { return is_present(folder / file); }

bool is_diffusers_model(const fs::path& path) {
  const SafetensorsNames names(kDiffusersStem);
  return holds(path, names.file) || holds(path, names.index);
}

/// By its contents, since the blobs of the hub's cache have no endings.
bool is_safetensors(const fs::path& path) {
  std::error_code unreadable;
  if (!fs::is_regular_file(path, unreadable)) return false;
  const FileBytes start = open_input(path).slice(0, 9).read();
  const std::string_view text = as_text(start.bytes);
  return !text.starts_with("GGUF") &&
         (path.extension() == ".safetensors" || (text.size() > 8 && text[8] == '{'));
}

Checkpoint open_file(const fs::path& path) {
  return is_safetensors(path) ? open_single_file(path) : Checkpoint::open(path);
}

/// `read_config` sees config.json, if there is one.
Checkpoint open_model(const fs::path& path, void (*read_config)(const Fields&, Metadata&)) {
  if (!fs::is_directory(path)) return open_file(path);
  Checkpoint checkpoint = {.inputs = hold_folder(path)};
  if (const fs::path config = path / "config.json"; is_present(config)) {
    const nlohmann::json json = read_json_file(config);
    about(config.string(), [&] {
      check(!json.contains("quantization_config"), "a quantization_config is not supported");
      read_config(Fields(json), checkpoint.metadata);
    });
  }
  for (const auto& [name, tensor] :
       read_safetensors_folder(path, SafetensorsNames(kDiffusersStem))) {
    checkpoint.tensors.push_back(tensor.lazy());
  }
  return checkpoint;
}

/// The sizes come from the tensors, so all that is left is to refuse other constants.
void check_transformer_config(const Fields& fields, Metadata& /*metadata*/) {
  const std::string name = fields.text("_class_name", "Flux2Transformer2DModel");
  check(name != "FluxTransformer2DModel", kFirstGeneration);
  check(name == "Flux2Transformer2DModel", "{} is not a FLUX.2 transformer", name.substr(0, 100));
  fields.expect("rope_theta", 2000);
  fields.expect("eps", 1e-6);
  fields.expect("patch_size", 1);
  if (fields.find("axes_dims_rope") == nullptr) return;
  const nlohmann::json& axes = fields.list("axes_dims_rope");
  check(axes.size() == 4 && std::count(axes.begin(), axes.end(), axes[0]) == 4,
        "axes_dims_rope is not supported unless it has four equal sizes");
}

void read_vae_config(const Fields& fields, Metadata& metadata) {
  check(fields.text("act_fn", "silu") == "silu", "act_fn is not supported unless it is silu");
  if (fields.find("norm_num_groups")) metadata.set(kNormGroupsKey, fields.count("norm_num_groups"));
  if (fields.find("batch_norm_eps")) metadata.set(kLatentEpsKey, fields.positive("batch_norm_eps"));
}

/// The transformer reads the padding, and was trained with its pipeline's token for that. Those who
/// publish or convert the encoder alone choose tokens of their own.
Checkpoint open_text_encoder(const fs::path& path, const fs::path& tokenizer) {
  const fs::path beside = path / ".." / kTokenizerFolder;
  if (tokenizer.empty() && holds(beside, "tokenizer.json") &&
      (is_pipeline(path / "..") || !holds(path, "tokenizer.json"))) {
    return open_hf_folder(path, beside);
  }
  Checkpoint checkpoint = is_safetensors(path)
                              ? with_tokenizer(open_single_text_encoder(path), path, tokenizer)
                              : Checkpoint::open(path, tokenizer);
  checkpoint.metadata.erase(tokenizer_keys::kPadding);
  return checkpoint;
}

/// The schedule is built in, so all that is left is to refuse another.
void check_scheduler(const Fields& fields) {
  const std::string name = fields.text("_class_name", "FlowMatchEulerDiscreteScheduler");
  check(name == "FlowMatchEulerDiscreteScheduler", "the scheduler {:.100} is not supported", name);
  check(fields.flag("use_dynamic_shifting", true),
        "a schedule without use_dynamic_shifting is not supported");
  check(fields.text("time_shift_type", "exponential") == "exponential",
        "time_shift_type is not supported unless it is exponential");
  fields.expect("num_train_timesteps", 1000);
  check(fields.number("shift_terminal", 0) == 0, "shift_terminal is not supported");
  for (const char* key : {"invert_sigmas", "stochastic_sampling", "use_beta_sigmas",
                          "use_exponential_sigmas", "use_karras_sigmas"}) {
    check(!fields.flag(key, false), "{} is not supported", key);
  }
}

/// As in diffusers, a pipeline that does not say so is not distilled.
void read_distillation(const fs::path& pipeline, Metadata& metadata) {
  const fs::path index = pipeline / kPipelineIndex;
  if (!is_present(index)) return;
  const nlohmann::json json = read_json_file(index);
  metadata.set(kDistilledKey,
               about(index.string(), [&] { return Fields(json).flag("is_distilled", false); }));
}

}  // namespace

bool is_pipeline(const fs::path& path) {
  return holds(path, kPipelineIndex) ||
         is_diffusers_model(path / folder_of(ImagePart::Transformer));
}

void check_pipeline(const fs::path& folder) {
  if (const fs::path index = folder / kPipelineIndex; is_present(index)) {
    const nlohmann::json json = read_json_file(index);
    about(index.string(), [&] {
      const std::string name = Fields(json).text("_class_name");
      check(!name.starts_with("Flux") || name.starts_with("Flux2"), kFirstGeneration);
      check(name.starts_with("Flux2Klein"), "{} is not supported, only FLUX.2 klein",
            name.substr(0, 100));
    });
  }
  if (const fs::path scheduler = folder / kSchedulerConfig; is_present(scheduler)) {
    const nlohmann::json json = read_json_file(scheduler);
    about(scheduler.string(), [&] { check_scheduler(Fields(json)); });
  }
}

bool names_transformer(const fs::path& path) {
  return is_pipeline(path) || is_diffusers_model(path) ||
         (holds(path, kManifest) && !holds(path, "config.json")) ||
         (is_safetensors(path) && is_image_transformer(open_file(path)));
}

Checkpoint open_any(const fs::path& path, const fs::path& tokenizer) {
  return names_transformer(path) ? open_image_part(path, ImagePart::Transformer)
                                 : Checkpoint::open(path, tokenizer);
}

}  // namespace flux

Checkpoint open_image_part(const std::filesystem::path& path, ImagePart part,
                           const std::filesystem::path& tokenizer) {
  using namespace flux;
  fs::path own = path;
  if (is_pipeline(path)) {
    check_pipeline(path);
    own /= folder_of(part);
    check(fs::is_directory(own), "{} has no folder {}", path.string(), folder_of(part));
  }
  Checkpoint checkpoint;
  if (part == ImagePart::TextEncoder) {
    checkpoint = merge_adapters(open_text_encoder(own, tokenizer));
  } else if (part == ImagePart::Vae) {
    checkpoint = open_model(own, read_vae_config);
    checkpoint = about(own.string(), [&] { return with_vae_names(std::move(checkpoint)); });
  } else {
    checkpoint = holds(own, kManifest) && !is_diffusers_model(own)
                     ? about(own.string(), [&] { return open_bundle(own); })
                     : open_model(own, check_transformer_config);
    checkpoint = about(own.string(), [&] { return with_transformer_names(std::move(checkpoint)); });
    if (is_diffusers_model(own))
      read_distillation(own == path ? own / ".." : path, checkpoint.metadata);
  }
  if (own != path) {
    std::vector<InputHold> holds = {checkpoint.inputs, hold_folder(path)};
    for (const fs::path& folder : fs::directory_iterator(path))
      holds.push_back(hold_folder(folder));
    checkpoint.inputs = hold_inputs({}, std::move(holds));
  }
  return checkpoint;
}

bool is_image_transformer(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors, [](const CheckpointTensor& tensor) {
    return tensor.name.ends_with("img_in.weight") || tensor.name.ends_with("x_embedder.weight");
  });
}

Checkpoint quantize_transformer(const Checkpoint& source, std::string_view type,
                                const QuantizeOptions& options) {
  const Checkpoint named = flux::with_transformer_names(source);
  Checkpoint blocks = {.metadata = named.metadata, .inputs = named.inputs};
  Checkpoint floats;
  Checkpoint packed;
  for (const CheckpointTensor& tensor : named.tensors) {
    if (tensor.name.ends_with(flux::kInt8Copy)) continue;
    (flux::is_in_block(tensor.name) ? blocks
     : is_float_type(tensor.type)   ? floats
                                    : packed)
        .tensors.push_back(tensor);
  }
  Checkpoint result = convert_tensors(blocks, type, options);
  for (const Checkpoint& others :
       {floats, convert_tensors(packed, "f16", {.threads = options.threads})}) {
    result.tensors.insert(result.tensors.end(), others.tensors.begin(), others.tensors.end());
  }
  return result;
}

}  // namespace packdot
