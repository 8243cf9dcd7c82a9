#include "io/flux/parts.h"

#include <algorithm>

#include "io/hf_folder.h"
#include "io/json_fields.h"
#include "io/json_file.h"
#include "io/safetensors.h"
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
  if (!is_safetensors(path)) return Checkpoint::open(path);
  Checkpoint checkpoint;
  for (const StoredTensor& tensor : read_safetensors(path))
    checkpoint.tensors.push_back(tensor.lazy());
  return checkpoint;
}

/// `read_config` sees config.json, if there is one.
Checkpoint open_model(const fs::path& path, void (*read_config)(const Fields&, Metadata&)) {
  if (!fs::is_directory(path)) return open_file(path);
  Checkpoint checkpoint;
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

Checkpoint open_text_encoder(const fs::path& path) {
  if (!fs::is_directory(path)) {
    Checkpoint checkpoint = Checkpoint::open(path);
    // Converters choose padding tokens of their own, and the transformer reads the padding.
    checkpoint.metadata.erase(tokenizer_keys::kPadding);
    return checkpoint;
  }
  const fs::path beside = path / ".." / kTokenizerFolder;
  return open_hf_folder(path, !holds(path, "tokenizer.json") && fs::exists(beside) ? beside : path);
}

}  // namespace

bool is_pipeline(const fs::path& path) { return holds(path, kPipelineIndex); }

void check_pipeline(const fs::path& folder) {
  const fs::path index = folder / kPipelineIndex;
  const nlohmann::json json = read_json_file(index);
  about(index.string(), [&] {
    const std::string name = Fields(json).text("_class_name");
    check(!name.starts_with("Flux") || name.starts_with("Flux2"), kFirstGeneration);
    check(name.starts_with("Flux2Klein"), "{} is not supported, only FLUX.2 klein",
          name.substr(0, 100));
  });
}

bool names_transformer(const fs::path& path) {
  return is_pipeline(path) || is_diffusers_model(path) ||
         (holds(path, kManifest) && !holds(path, "config.json")) ||
         (is_safetensors(path) && is_transformer(open_file(path)));
}

}  // namespace flux

Checkpoint open_image_part(const std::filesystem::path& path, ImagePart part) {
  using namespace flux;
  fs::path own = path;
  if (is_pipeline(path)) {
    check_pipeline(path);
    own /= folder_of(part);
    check(fs::is_directory(own), "{} has no folder {}", path.string(), folder_of(part));
  }
  if (part == ImagePart::TextEncoder) return open_text_encoder(own);
  if (part == ImagePart::Vae) {
    Checkpoint vae = open_model(own, read_vae_config);
    return about(own.string(), [&] { return with_vae_names(std::move(vae)); });
  }
  Checkpoint transformer = holds(own, kManifest) && !is_diffusers_model(own)
                               ? about(own.string(), [&] { return open_bundle(own); })
                               : open_model(own, check_transformer_config);
  return about(own.string(), [&] { return with_transformer_names(std::move(transformer)); });
}

Checkpoint quantize_transformer(const Checkpoint& source, std::string_view type,
                                const QuantizeOptions& options) {
  Checkpoint named = flux::with_transformer_names(source);
  std::erase_if(named.tensors,
                [](const auto& tensor) { return tensor.name.ends_with(flux::kInt8Copy); });
  Checkpoint result = quantize(named, type, options);
  const Checkpoint halves = quantize(named, "f16", options);
  for (size_t i = 0; i < named.tensors.size(); ++i) {
    const CheckpointTensor& tensor = named.tensors[i];
    if (flux::is_in_block(tensor.name)) continue;
    result.tensors[i] = is_float_type(tensor.type) ? tensor : halves.tensors[i];
  }
  return result;
}

}  // namespace packdot
