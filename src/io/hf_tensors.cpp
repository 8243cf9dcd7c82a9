#include "io/hf_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "families/family.h"
#include "families/hybrid.h"
#include "families/tensor_table.h"
#include "io/hf_conversions.h"
#include "io/hf_store.h"
#include "io/quantized/import.h"
#include "io/quantized/module.h"
#include "io/sorted_columns.h"

namespace packdot {
namespace {

/// `read()` gives the matrix of each expert.
CheckpointTensor stacked(CheckpointTensor like, const TensorSpec& spec, uint64_t nbytes,
                         const auto& read) {
  like.shape = spec.shape;
  like.nbytes = nbytes;
  like.read = [read] { return stack_rows(read()); };
  return like;
}

class Importer {
  using enum TensorRole;

 public:
  Importer(HfConfig& config, const quantized::Settings& quantization, const StoredTensors& stored)
      : config_(config), store_(config, quantization, stored) {
    for (const auto& [name, key] : config.constants)
      config.set(key.c_str(), store_.take_integers(name));
    spec_ = spec_of(config.metadata);
    spec_.vocabulary = static_cast<int>(config.vocabulary);
    spec_.tied = config.tied && store_.merge_tables(name_of(Embedding, -1), name_of(Head, -1));
    for (int layer = 0; layer < spec_.layers; ++layer) {
      auto* own = std::get_if<AttentionSpec>(&spec_.layer_specs[layer].mixer);
      if (own == nullptr) continue;
      own->values_from_keys = config.fields.flag("attention_k_eq_v", false) && own->window == 0;
      if (own->cache_of < 0) continue;
      // The published folders have these, though no layer reads them.
      for (const TensorRole role : {Key, Value, KeyNorm})
        store_.skip(hf_name_of(spec_, role, layer) + ".");
    }
  }

  std::vector<CheckpointTensor> import() && {
    std::vector<CheckpointTensor> tensors = take_all(tensor_table(spec_));
    if (spec_.mtp_layer) std::ranges::move(take_mtp(*spec_.mtp_layer), std::back_inserter(tensors));
    store_.expect_no_others();
    return tensors;
  }

 private:
  /// The model runs without its head, so one that cannot be read is only left out.
  std::vector<CheckpointTensor> take_mtp(const LayerSpec& layer) {
    std::vector<CheckpointTensor> tensors;
    if (store_.has(name_of(MtpProjection, spec_.layers))) {
      spec_.layer_specs.push_back(layer);
      std::vector<TensorSpec> table = tensor_table(spec_);
      std::erase_if(table, [&](const TensorSpec& entry) { return entry.layer != spec_.layers; });
      try {
        tensors = take_all(table);
        declare_mtp_layer(config_, spec_);
      } catch (const Error& error) {
        warn("the MTP head is left out: {}", error.what());
      }
    }
    store_.skip("mtp.");
    store_.skip("model.mtp.");
    return tensors;
  }

  std::vector<CheckpointTensor> take_all(std::span<const TensorSpec> table) {
    std::vector<CheckpointTensor> tensors;
    for (const TensorSpec& entry : table) {
      const auto add = [&](std::string name, CheckpointTensor tensor) {
        tensor.name = std::move(name);
        tensors.push_back(in_gguf_form(std::move(tensor), entry, spec_,
                                       config_.centred_norms && !store_.converted_by_mlx()));
      };
      add(weight_name(entry.role, entry.layer), take_weight(entry));
      if (config_.biased.contains(entry.role) || spec_.biased.contains(entry.role))
        add(entry.name + ".bias", take_bias(entry));
    }
    return tensors;
  }

  /// The alias that the folder has, or else the table's name. Stacked experts and some vectors are
  /// no module's weight.
  std::string name_of(TensorRole role, int layer) const {
    for (const auto& [aliased, alias] : config_.aliases) {
      const std::string whole = fmt::format("model.layers.{}.{}", layer, alias);
      if (aliased == role && store_.has(whole)) return whole;
    }
    const RoleInfo& info = info_of(role);
    const bool bare =
        info.bare || (info.rank == 3 && info.of_experts()) || role == Sinks || role == LayerScale;
    return hf_name_of(spec_, role, layer) + (bare ? "" : ".weight");
  }

  CheckpointTensor take_weight(const TensorSpec& entry) {
    const TensorRole role = entry.role;
    const std::string name = name_of(role, entry.layer);
    if (role == KeyUp || role == ValueUp) return take_latent_up(entry, name);
    if (entry.shape.size() == 3) return take_experts(entry);
    if (role == LayerEmbeddings && spec_.ngrams.layer >= 0) return take_ngram_table(entry);
    if ((role == QueryKeyValue || role == OutputGate) &&
        store_.has(name_of(GroupedDeltaInputs, entry.layer)))
      return take_grouped_inputs(entry,
                                 std::get<DeltaNetSpec>(spec_.layer_specs[entry.layer].mixer));
    if (const std::string pair = pair_module_of(entry) + ".weight";
        !store_.has(name) && store_.has(pair))
      return take_from_pair(entry, pair);
    std::vector<int64_t> shape = entry.shape;
    const bool convolves = info_of(role).is_convolution();
    if (convolves || role == SharedRouter)
      shape.insert(shape.end() - (convolves && store_.converted_by_mlx() ? 0 : 1), 1);
    return store_.take(name, shape);
  }

  CheckpointTensor take_from_pair(const TensorSpec& entry, const std::string& name) {
    const int64_t rows = entry.shape[0];
    int64_t all = 2 * rows;
    if (entry.role == IndexQuery || entry.role == IndexKey) {
      const IndexSpec& index = std::get<AttentionSpec>(spec_.layer_specs[entry.layer].mixer).index;
      all = int64_t{index.heads + 1} * index.head_size;
    }
    const HfStore::Shape shape = {all, entry.shape[1]};
    const bool first = entry.role == IndexQuery || entry.role == Gate || entry.role == SharedGate;
    return first ? with_rows(store_.find(name, shape), {{0, rows}})
                 : with_rows(store_.take(name, shape), {{all - rows, rows}});
  }

  /// One tensor has each head's rows for the key, and then those for the value.
  CheckpointTensor take_latent_up(const TensorSpec& entry, const std::string& name) {
    const auto& own = std::get<AttentionSpec>(spec_.layer_specs[entry.layer].mixer);
    const LatentSpec latent = own.latent.value_or(LatentSpec());
    const HfStore::Shape shape = {int64_t{own.heads} * (latent.plain_size + latent.value_size),
                                  latent.rank};
    if (entry.role == ValueUp)
      return with_rows_of_each(store_.take(name, shape), own.heads,
                               {{latent.plain_size, latent.value_size}});
    return transposed_stack(
        with_rows_of_each(store_.find(name, shape), own.heads, {{0, latent.plain_size}}));
  }

  /// It is published in shards, which stay where they lie.
  CheckpointTensor take_ngram_table(const TensorSpec& entry) {
    if (store_.has(entry.hf_name + ".weight")) return store_.take(entry.hf_name + ".weight", {});
    const auto name = [&](size_t i) { return fmt::format("{}.shard_{}.weight", entry.hf_name, i); };
    std::vector<CheckpointTensor> shards = {store_.take(name(0), {})};
    while (store_.has(name(shards.size()))) shards.push_back(store_.take(name(shards.size()), {}));
    CheckpointTensor table = {.shape = {0, entry.shape[1]}, .type = shards.front().type};
    for (const CheckpointTensor& shard : shards) {
      check(shard.shape.size() == 2 && shard.shape[1] == entry.shape[1] && shard.type == table.type,
            "the shards of {} must have one type, and rows of {}", entry.hf_name, entry.shape[1]);
      table.shape[0] += shard.shape[0];
      table.nbytes += shard.nbytes;
    }
    table.read_parts = [shards] {
      std::vector<PackedMatrix> parts;
      parts.reserve(shards.size());
      for (const CheckpointTensor& shard : shards) parts.push_back(shard.read());
      return parts;
    };
    table.read = [parts = table.read_parts] { return stack_rows(parts()); };
    return table;
  }

  /// The rows of a gate or of an up, where the two alternate.
  static RowRuns alternate_rows(const TensorSpec& entry) {
    RowRuns runs;
    for (int64_t i = 0; i < entry.shape[1]; ++i)
      runs.push_back({2 * i + (entry.role == ExpertUps ? 1 : 0), 1});
    return runs;
  }

  CheckpointTensor take_interleaved(const TensorSpec& entry, const std::string& name) {
    const bool down = entry.role == ExpertDowns, transposed = !store_.is_packed(name);
    HfStore::Shape shape = {entry.shape[0], (down ? 1 : 2) * entry.shape[1], entry.shape[2]};
    if (transposed) std::swap(shape[1], shape[2]);
    CheckpointTensor all =
        entry.role == ExpertGates ? store_.find(name, shape) : store_.take(name, shape);
    if (transposed) all = transposed_stack(std::move(all));
    return down ? all : with_rows_of_each(std::move(all), shape[0], alternate_rows(entry));
  }

  CheckpointTensor take_bias(const TensorSpec& entry) {
    const HfStore::Shape shape(entry.shape.begin(), entry.shape.end() - 1);
    if (shape.size() == 1) return store_.take(entry.hf_name + ".bias", shape);
    if (entry.role == ExpertDowns) return store_.take(entry.hf_name + "_bias", shape);
    const std::string name = name_of(ExpertGatesAndUps, entry.layer) + "_bias";
    const HfStore::Shape both = {shape[0], 2 * shape[1]};
    return with_cols(entry.role == ExpertGates ? store_.find(name, both) : store_.take(name, both),
                     alternate_rows(entry));
  }

  /// One tensor has q, k, v and, last, z.
  CheckpointTensor take_grouped_inputs(const TensorSpec& entry, const DeltaNetSpec& spec) {
    const std::string name = name_of(TensorRole::GroupedDeltaInputs, entry.layer);
    const std::vector<int64_t> shape = {spec.qkv_width() + spec.value_width(), entry.shape[1]};
    const RowRuns all = ungrouped_inputs(spec);
    const auto gates = all.end() - spec.key_heads;
    return entry.role == TensorRole::OutputGate
               ? with_rows(store_.take(name, shape), {gates, all.end()})
               : with_rows(store_.find(name, shape), {all.begin(), gates});
  }

  /// A folder has a tensor for each expert, or one for all. That of the gates also has the ups.
  CheckpointTensor take_experts(const TensorSpec& spec) {
    const bool down = spec.role == TensorRole::ExpertDowns;
    const std::string name = name_of(down ? spec.role : TensorRole::ExpertGatesAndUps, spec.layer);
    for (const char* block : {"mlp", "block_sparse_moe"}) {
      const std::string in_mlx = fmt::format("model.layers.{}.{}.switch_mlp{}.weight", spec.layer,
                                             block, spec.hf_name.substr(spec.hf_name.rfind('.')));
      if (store_.has(in_mlx)) return store_.take(in_mlx, spec.shape);
    }
    if (config_.interleaved_experts) return take_interleaved(spec, name);
    if (!store_.has(name)) return take_each_expert(spec);
    if (down) return store_.take(name, spec.shape);
    const int64_t rows = spec.shape[1];
    const int64_t half = spec.role == TensorRole::ExpertUps ? 1 : 0;
    const std::vector<int64_t> shape = {spec.shape[0], 2 * rows, spec.shape[2]};
    const CheckpointTensor both = half == 0 ? store_.find(name, shape) : store_.take(name, shape);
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
      each->push_back(store_.take(name, HfStore::Shape{spec.shape[1], spec.shape[2]}));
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

  HfConfig& config_;
  HfStore store_;
  ModelSpec spec_;
};

}  // namespace

quantized::Settings quantization_of(const HfConfig& config) {
  if (config.quantization == nullptr) return {};
  return about("quantization_config", [&] { return quantized::Settings(*config.quantization); });
}

bool is_bare_decoder(const StoredTensors& stored) { return stored.contains("embed_tokens.weight"); }

std::vector<CheckpointTensor> import_hf_tensors(HfConfig& config, const StoredTensors& stored) {
  return Importer(config, quantization_of(config), stored).import();
}

}  // namespace packdot
