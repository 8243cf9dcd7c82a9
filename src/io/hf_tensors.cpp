#include "io/hf_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "families/family.h"
#include "families/tensor_table.h"
#include "io/hf_conversions.h"
#include "io/quantized/import.h"
#include "io/quantized/module.h"
#include "io/sorted_columns.h"

namespace packdot {
namespace {

/// Keeps little of either in memory.
bool same_bytes(const StoredTensor& a, const StoredTensor& b) {
  constexpr uint64_t kPiece = 16 << 20;
  bool same = a.data.size() == b.data.size();
  for (uint64_t at = 0; same && at < a.data.size(); at += kPiece) {
    same = as_text(a.data.slice(at, kPiece).read().bytes) ==
           as_text(b.data.slice(at, kPiece).read().bytes);
  }
  return same;
}

/// `read()` gives the matrix of each expert.
CheckpointTensor stacked(CheckpointTensor like, const TensorSpec& spec, uint64_t nbytes,
                         const auto& read) {
  like.shape = spec.shape;
  like.nbytes = nbytes;
  like.read = [read] { return stack_rows(read()); };
  return like;
}

/// Under the names of a model that takes only text. MLX nests that one level deeper.
template <class Tensors>
Tensors with_text_names(const Tensors& stored, bool bare) {
  Tensors tensors;
  for (const auto& [name, tensor] : stored) {
    std::string plain = bare ? "model." + name : name;
    if (name.starts_with("model.language_model."))
      plain = "model" + name.substr(name.find('.', name.find('.') + 1));
    if (name.starts_with("language_model.")) plain = name.substr(name.find('.') + 1);
    check(tensors.emplace(plain, tensor).second, "tensor {} is there under two names", plain);
  }
  return tensors;
}

class Importer {
 public:
  Importer(const HfConfig& config, const quantized::Settings& quantization, StoredTensors stored)
      : config_(config) {
    std::erase_if(stored, [&](const auto& entry) {
      return std::ranges::any_of(
          config.skipped, [&](const std::string& start) { return entry.first.starts_with(start); });
    });
    const bool bare = is_bare_decoder(stored);
    packed_ = with_text_names(quantized::take_matrices(quantization, stored), bare);
    stored_ = with_text_names(stored, bare);
    for (const auto& [name, tensor] : stored_) {
      // MLX puts a convolution's taps before its one channel, and adds 1 to the norms as it does
      // so.
      if (name.ends_with(".conv1d.weight") && row_length(tensor.shape) == 1)
        converted_by_mlx_ = true;
    }
  }

  std::vector<CheckpointTensor> import() && {
    ModelSpec spec = spec_of(config_.metadata);
    spec.vocabulary = static_cast<int>(config_.vocabulary);
    spec.tied = config_.tied && merge_tables();
    for (const TensorSpec& entry : tensor_table(spec)) {
      const auto add = [&](std::string name, CheckpointTensor tensor) {
        tensor.name = std::move(name);
        tensors_.push_back(in_gguf_form(std::move(tensor), entry, spec,
                                        config_.centred_norms && !converted_by_mlx_));
      };
      add(weight_name(entry.role, entry.layer), take_weight(entry, spec));
      if (config_.biased.contains(entry.role))
        add(entry.name + ".bias", take(entry.hf_name + ".bias", {entry.shape[0]}));
    }
    for (const auto& [name, tensor] : stored_) {
      // AutoGPTQ saves a bias even where the model has none.
      const bool idle = config_.quantization != nullptr && name.ends_with(".bias") &&
                        quantized::is_all_zero(tensor);
      if (!idle && !name.ends_with(".rotary_emb.inv_freq")) refuse_extra(name);
    }
    if (!packed_.empty()) refuse_extra(packed_.begin()->first);
    return std::move(tensors_);
  }

 private:
  static void refuse_extra(const std::string& name) {
    fail("tensor {} has no place in the model that config.json describes", name);
  }

  bool has(const std::string& name) const {
    return stored_.contains(name) || packed_.contains(name);
  }

  /// Tied tables may be saved under either name, or under both. Two that differ stay apart whatever
  /// the config says, as they do in transformers.
  bool merge_tables() {
    const auto head = stored_.find(name_of(TensorRole::Head, -1));
    if (head == stored_.end()) return !has(name_of(TensorRole::Head, -1));
    if (packed_.contains(name_of(TensorRole::Embedding, -1))) return false;
    const auto [embedding, added] =
        stored_.emplace(name_of(TensorRole::Embedding, -1), head->second);
    if (!added && !same_bytes(embedding->second, head->second)) return false;
    stored_.erase(head);
    return true;
  }

  /// The alias that the folder has, or else the table's name. Stacked experts are no module's
  /// weight.
  std::string name_of(TensorRole role, int layer) const {
    const std::string prefix = layer < 0 ? "" : fmt::format("model.layers.{}.", layer);
    for (const auto& [aliased, alias] : config_.aliases) {
      if (aliased == role && has(prefix + alias)) return prefix + alias;
    }
    const RoleInfo& info = info_of(role);
    return fmt::format("{}{}{}", prefix, info.hf_name,
                       info.rank == 3 || info.bare ? "" : ".weight");
  }

  CheckpointTensor find(const std::string& name, const std::vector<int64_t>& shape) const {
    check(has(name), "tensor {} is missing", name);
    CheckpointTensor found = packed_.contains(name) ? packed_.at(name) : stored_.at(name).lazy();
    check(found.shape == shape, "tensor {} has the shape [{}], but config.json implies [{}]", name,
          fmt::join(found.shape, ", "), fmt::join(shape, ", "));
    // Otherwise it would pass for a matrix that needs no scales.
    check(found.type != "f8_e4m3" || packed_.contains(name),
          "tensor {} is F8_E4M3, but config.json has no quantization_config", name);
    return found;
  }

  CheckpointTensor take(const std::string& name, const std::vector<int64_t>& shape) {
    CheckpointTensor tensor = find(name, shape);
    stored_.erase(name);
    packed_.erase(name);
    return tensor;
  }

  CheckpointTensor take_weight(const TensorSpec& entry, const ModelSpec& spec) {
    using enum TensorRole;
    if (entry.shape.size() == 3) return take_experts(entry);
    if ((entry.role == QueryKeyValue || entry.role == OutputGate) &&
        has(name_of(GroupedDeltaInputs, entry.layer)))
      return take_grouped_inputs(entry,
                                 std::get<DeltaNetSpec>(spec.layer_specs[entry.layer].mixer));
    std::vector<int64_t> shape = entry.shape;
    if (entry.role == Convolution || entry.role == SharedRouter)
      shape.insert(shape.end() - (entry.role == Convolution && converted_by_mlx_ ? 0 : 1), 1);
    return take(name_of(entry.role, entry.layer), shape);
  }

  /// One tensor has q, k, v and, last, z.
  CheckpointTensor take_grouped_inputs(const TensorSpec& entry, const DeltaNetSpec& spec) {
    const std::string name = name_of(TensorRole::GroupedDeltaInputs, entry.layer);
    const std::vector<int64_t> shape = {spec.qkv_width() + spec.value_width(), entry.shape[1]};
    const RowRuns all = ungrouped_inputs(spec);
    const auto gates = all.end() - spec.key_heads;
    return entry.role == TensorRole::OutputGate
               ? with_rows(take(name, shape), {gates, all.end()})
               : with_rows(find(name, shape), {all.begin(), gates});
  }

  /// A folder has a tensor for each expert, or one for all. That of the gates also has the ups.
  CheckpointTensor take_experts(const TensorSpec& spec) {
    const bool down = spec.role == TensorRole::ExpertDowns;
    const std::string name = name_of(down ? spec.role : TensorRole::ExpertGatesAndUps, spec.layer);
    for (const char* block : {"mlp", "block_sparse_moe"}) {
      const std::string in_mlx = fmt::format("model.layers.{}.{}.switch_mlp{}.weight", spec.layer,
                                             block, spec.hf_name.substr(spec.hf_name.rfind('.')));
      if (has(in_mlx)) return take(in_mlx, spec.shape);
    }
    if (!has(name)) return take_each_expert(spec);
    if (down) return take(name, spec.shape);
    const int64_t rows = spec.shape[1];
    const int64_t half = spec.role == TensorRole::ExpertUps ? 1 : 0;
    const std::vector<int64_t> shape = {spec.shape[0], 2 * rows, spec.shape[2]};
    const CheckpointTensor both = half == 0 ? find(name, shape) : take(name, shape);
    return stacked(both, spec, both.nbytes / 2, [=] {
      const PackedMatrix all = both.read();
      std::vector<PackedMatrix> parts;
      for (int64_t first = half * rows; first < all.rows; first += 2 * rows)
        parts.push_back(slice_rows(all, first, rows));
      return parts;
    });
  }

  CheckpointTensor take_each_expert(const TensorSpec& spec) {
    const size_t dot = spec.hf_name.rfind('.');
    const auto each = std::make_shared<std::vector<CheckpointTensor>>();
    for (int64_t e = 0; e < spec.shape[0]; ++e) {
      const std::string name =
          fmt::format("{}.{}{}.weight", spec.hf_name.substr(0, dot), e, spec.hf_name.substr(dot));
      each->push_back(take(name, {spec.shape[1], spec.shape[2]}));
      check(each->back().type == each->front().type,
            "tensor {} is {}, but the first expert's is {}", name, each->back().type,
            each->front().type);
    }
    CheckpointTensor all =
        stacked(each->front(), spec, each->front().nbytes * each->size(), [each] {
          std::vector<PackedMatrix> parts;
          for (const CheckpointTensor& expert : *each) parts.push_back(expert.read());
          return parts;
        });
    if (std::ranges::none_of(*each,
                             [](const auto& expert) { return expert.read_sorted != nullptr; }))
      return all;
    return with_sorted_columns(all, [each] {
      std::vector<PackedMatrix> parts;
      std::vector<int32_t> columns;
      for (const CheckpointTensor& expert : *each) {
        const SortedMatrix own = read_with_columns(expert);
        parts.push_back(own.matrix);
        columns.insert(columns.end(), own.columns.begin(), own.columns.end());
      }
      return SortedMatrix{stack_rows(parts), columns};
    });
  }

  const HfConfig& config_;
  StoredTensors stored_;
  quantized::Matrices packed_;
  bool converted_by_mlx_ = false;
  std::vector<CheckpointTensor> tensors_;
};

}  // namespace

quantized::Settings quantization_of(const HfConfig& config) {
  if (config.quantization == nullptr) return {};
  return about("quantization_config", [&] { return quantized::Settings(*config.quantization); });
}

bool is_bare_decoder(const StoredTensors& stored) { return stored.contains("embed_tokens.weight"); }

std::vector<CheckpointTensor> import_hf_tensors(const HfConfig& config,
                                                const StoredTensors& stored) {
  return Importer(config, quantization_of(config), stored).import();
}

}  // namespace packdot
