// LoRA files for the transformer, in the namings that its trainers write.
#include <algorithm>
#include <map>

#include "core/json_fields.h"
#include "io/flux/parts.h"
#include "io/json_file.h"
#include "io/lora_file.h"
#include "io/quantized/module.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLoraPrefixes[] = {"base_model.model.", "model.diffusion_model.",
                                              "diffusion_model.",  "transformer.",
                                              "lora_unet_",        "lora_transformer_"};

/// Kohya's trainer writes underscores for dots, so names are compared in that form.
std::string flat_name(std::string name) {
  std::ranges::replace(name, '.', '_');
  return name;
}

/// PEFT's settings: diffusers puts them in the file's header, and PEFT itself in a file beside it.
nlohmann::json peft_settings(const fs::path& file) {
  constexpr std::string_view kOwner = "transformer.";
  const auto header = read_safetensors_metadata(file);
  if (const auto found = header.find("lora_adapter_metadata"); found != header.end()) {
    const nlohmann::json stated = parse_json(found->second, found->first);
    nlohmann::json settings = nlohmann::json::object();
    for (const auto& [key, value] : stated.items())
      settings[key.starts_with(kOwner) ? key.substr(kOwner.size()) : key] = value;
    return settings;
  }
  const fs::path beside = file.parent_path() / "adapter_config.json";
  return file.filename() == "adapter_model.safetensors" && is_present(beside)
             ? read_json_file(beside)
             : nlohmann::json::object();
}

/// The rows of a matrix that a name stands for.
struct LoraTarget {
  std::string tensor;
  int64_t first;
  int64_t rows;
  int64_t cols;
  bool swapped;  ///< its halves lie in the other order in the matrix
};

std::map<std::string, LoraTarget> lora_targets(const Checkpoint& transformer) {
  std::map<std::string, LoraTarget> targets;
  for (const CheckpointTensor& tensor : transformer.tensors) {
    if (tensor.shape.size() != 2 || !tensor.name.ends_with(".weight")) continue;
    const std::string own = tensor.name.substr(0, tensor.name.rfind('.'));
    targets[flat_name(own)] = {tensor.name, 0, tensor.shape[0], tensor.shape[1], false};
    const flux::DiffusersNames others = flux::diffusers_names(own);
    for (int64_t i = 0; i < std::ssize(others.stacked); ++i) {
      const int64_t rows = tensor.shape[0] / std::ssize(others.stacked);
      targets[flat_name(others.stacked[i])] = {tensor.name, i * rows, rows, tensor.shape[1],
                                               others.swapped};
    }
  }
  return targets;
}

struct LoraUpdate {
  LoraTarget target;
  StoredTensor down;
  StoredTensor up;
  float scale;

  void add_to(std::vector<float>& weights, int threads) const {
    std::vector<float> b = quantized::floats_in(up);
    if (target.swapped) {
      std::rotate(b.begin(), b.begin() + target.rows / 2 * down.shape[0], b.end());
    }
    add_low_rank(std::span(weights).subspan(target.first * target.cols, target.rows * target.cols),
                 quantized::floats_in(down), b, down.shape[0], scale, threads);
  }
};

/// By the names of the transformer's tensors.
using LoraUpdates = std::map<std::string, std::vector<LoraUpdate>>;

void read_lora(const Lora& lora, const Checkpoint& transformer, LoraUpdates& updates) {
  fs::path file = lora.path;
  if (fs::is_directory(file)) {
    file /= is_present(file / "adapter_model.safetensors") ? "adapter_model.safetensors"
                                                           : "pytorch_lora_weights.safetensors";
  }
  const std::vector<StoredTensor> tensors = read_safetensors(file);
  about(file.string(), [&] {
    const nlohmann::json settings = peft_settings(file);
    const std::map<std::string, LoraTarget> targets = lora_targets(transformer);
    for (const auto& entry : lora_modules(tensors, kLoraPrefixes)) {
      const auto target = targets.find(flat_name(entry.first));
      check(target != targets.end(), "{} is no layer of this FLUX.2 transformer", entry.first);
      about(entry.first, [&] {
        const LoraTarget& own = target->second;
        const auto [down, up] = entry.second.fitting(own.rows, own.cols);
        const float scale = entry.second.scale(entry.first, Fields(settings), lora.scale);
        updates[own.tensor].push_back({own, down, up, scale});
      });
    }
  });
}

/// A quantised matrix becomes bf16: on its old grid, most of an update would be rounded away.
CheckpointTensor with_updates(const CheckpointTensor& tensor, std::vector<LoraUpdate> updates,
                              int threads) {
  const FormatInfo& info =
      format_info(is_float_type(tensor.type) ? parse_format(tensor.type) : Format::BF16);
  return {tensor.name, tensor.shape, std::string(info.name),
          static_cast<uint64_t>(element_count(tensor.shape) * info.block_bytes),
          [tensor, updates = std::move(updates), format = info.format, threads] {
            std::vector<float> weights = dequantize(tensor.read());
            for (const LoraUpdate& update : updates) update.add_to(weights, threads);
            return quantize(weights, tensor.shape[0], tensor.shape[1], format,
                            {.threads = threads});
          }};
}

}  // namespace

Checkpoint merge_loras(Checkpoint transformer, std::span<const Lora> loras, int threads) {
  LoraUpdates updates;
  for (const Lora& lora : loras) read_lora(lora, transformer, updates);
  for (CheckpointTensor& tensor : transformer.tensors) {
    if (const auto found = updates.find(tensor.name); found != updates.end())
      tensor = with_updates(tensor, std::move(found->second), threads);
  }
  for (const auto& entry : updates) {
    std::erase_if(transformer.tensors, [&](const CheckpointTensor& tensor) {
      return tensor.name == entry.first + flux::kInt8Copy;
    });
  }
  return transformer;
}

}  // namespace packdot
