// LoRA files for the transformer, in the namings that its trainers write.
#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "core/json_fields.h"
#include "io/flux/parts.h"
#include "io/json_file.h"
#include "io/quantized/module.h"
#include "packdot/host.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLoraPrefixes[] = {"base_model.model.", "model.diffusion_model.",
                                              "diffusion_model.",  "transformer.",
                                              "lora_unet_",        "lora_transformer_"};

/// A module's update is scale · up · down.
struct LoraModule {
  std::optional<StoredTensor> down;  ///< [rank, inputs]
  std::optional<StoredTensor> up;    ///< [outputs, rank]
  std::optional<StoredTensor> alpha;
};

struct LoraEnding {
  std::string_view text;
  std::optional<StoredTensor> LoraModule::*field;
};

constexpr LoraEnding kLoraEndings[] = {{".lora_A.weight", &LoraModule::down},
                                       {".lora_B.weight", &LoraModule::up},
                                       {".lora_A.default.weight", &LoraModule::down},
                                       {".lora_B.default.weight", &LoraModule::up},
                                       {".lora_down.weight", &LoraModule::down},
                                       {".lora_up.weight", &LoraModule::up},
                                       {".lora.down.weight", &LoraModule::down},
                                       {".lora.up.weight", &LoraModule::up},
                                       {".alpha", &LoraModule::alpha}};

/// Kohya's trainer writes underscores for dots, so names are compared in that form.
std::string flat_name(std::string name) {
  std::ranges::replace(name, '.', '_');
  return name;
}

/// By their names, without a prefix.
std::map<std::string, LoraModule> lora_modules(const std::vector<StoredTensor>& tensors) {
  std::map<std::string, LoraModule> modules;
  for (const StoredTensor& tensor : tensors) {
    std::string_view name = tensor.name;
    const LoraEnding* ending = std::ranges::find_if(
        kLoraEndings, [&](const LoraEnding& each) { return name.ends_with(each.text); });
    check(ending != std::end(kLoraEndings),
          "tensor {} is no part of a plain LoRA; DoRA, LoKr and LoHa are not supported", name);
    check(is_float_type(tensor.type), "tensor {} must be F32, F16 or BF16", name);
    name.remove_suffix(ending->text.size());
    for (const std::string_view prefix : kLoraPrefixes) {
      if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    }
    std::optional<StoredTensor>& field = modules[std::string(name)].*ending->field;
    check(!field, "tensor {} is there under two names", tensor.name);
    field = tensor;
  }
  check(!modules.empty(), "it has no tensors");
  return modules;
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

/// alpha / rank. A file that states no alpha has the update as it is meant.
double scale_of(const std::string& name, const LoraModule& module, int64_t whole_rank,
                const Fields& settings) {
  const auto rank = static_cast<double>(whole_rank);
  if (module.alpha) {
    check(element_count(module.alpha->shape) == 1, "its alpha must be one number");
    return quantized::floats_in(*module.alpha)[0] / rank;
  }
  double alpha = settings.number("lora_alpha", rank);
  const Fields exceptions = settings.object_or_empty("alpha_pattern");
  for (const std::string& pattern : exceptions.unread()) {
    check(pattern.find_first_of("*+?[(|\\^$") == std::string::npos,
          "a regular expression in alpha_pattern is not supported");
    if (("." + name).ends_with("." + pattern)) alpha = exceptions.number(pattern.c_str());
  }
  return alpha / (settings.flag("use_rslora", false) ? std::sqrt(rank) : rank);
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
    const std::vector<float> a = quantized::floats_in(down);
    const std::vector<float> b = quantized::floats_in(up);
    const int64_t rank = down.shape[0];
    const int64_t cols = target.cols;
    parallel_for(target.rows, 16, threads, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        const int64_t place = target.swapped ? (row + target.rows / 2) % target.rows : row;
        float* const to = &weights[(target.first + place) * cols];
        for (int64_t r = 0; r < rank; ++r) {
          const float factor = scale * b[row * rank + r];
          const float* const from = &a[r * cols];
          for (int64_t col = 0; col < cols; ++col) to[col] += factor * from[col];
        }
      }
    });
  }
};

/// By the names of the transformer's tensors.
using LoraUpdates = std::map<std::string, std::vector<LoraUpdate>>;

LoraUpdate lora_update(const LoraModule& module, const LoraTarget& target) {
  if (!module.down || !module.up) fail("one of its two matrices is missing");
  const quantized::Shape& down = module.down->shape;
  const quantized::Shape& up = module.up->shape;
  check(down.size() == 2 && down[0] > 0 && down[1] == target.cols &&
            up == quantized::Shape{target.rows, down[0]},
        "its matrices do not fit the model's [{}, {}], so it was made for another model",
        target.rows, target.cols);
  return {target, *module.down, *module.up};
}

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
    for (const auto& entry : lora_modules(tensors)) {
      const auto target = targets.find(flat_name(entry.first));
      check(target != targets.end(), "{} is no layer of this FLUX.2 transformer", entry.first);
      about(entry.first, [&] {
        LoraUpdate update = lora_update(entry.second, target->second);
        update.scale =
            static_cast<float>(lora.scale * scale_of(entry.first, entry.second,
                                                     update.down.shape[0], Fields(settings)));
        check(std::isfinite(update.scale), "its scale is not finite");
        updates[target->second.tensor].push_back(std::move(update));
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
