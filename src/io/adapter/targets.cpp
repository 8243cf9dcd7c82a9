#include "io/adapter/targets.h"

#include "core/check.h"
#include "families/family.h"
#include "families/tensor_table.h"
#include "io/hf_conversions.h"
#include "io/input_file.h"

namespace packdot {
namespace {

/// The tensor in which a converter may have stacked it with its neighbours in the table.
TensorRole stacked_role(TensorRole role) {
  using enum TensorRole;
  switch (role) {
    case Query:
    case Key:
    case Value: return QueryKeyValue;
    case QueryKeyValue:
    case OutputGate: return DeltaInputs;
    case Beta:
    case Alpha: return BetaAlpha;
    case MixerStreamDown:
    case MixerStreamInject: return MixerStreamDownAndInject;
    case FeedForwardStreamDown:
    case FeedForwardStreamInject: return FeedForwardStreamDownAndInject;
    default: return role;
  }
}

bool takes_adapter(TensorRole role) {
  const RoleInfo& info = info_of(role);
  return info.rank == 2 && !info.is_convolution() && role != TensorRole::Embedding &&
         role != TensorRole::LayerEmbeddings;
}

/// With the tensors that are grouped by key head as the checkpoint has them, and an output head
/// even if it is tied.
ModelSpec spec_for_adapters(const Checkpoint& base) {
  using enum TensorRole;
  ModelSpec spec = spec_of(base.metadata);
  check(spec.rotation.size == 0, "an adapter on Hadamard-rotated weights is not supported");
  const CheckpointTensor* table = base.find(weight_name(Embedding));
  if (table == nullptr) fail("its base has no tensor {}", weight_name(Embedding));
  spec.vocabulary = static_cast<int>(row_count(table->shape));
  spec.tied = false;
  for (int layer = 0; layer < spec.layers; ++layer) {
    auto* own = std::get_if<DeltaNetSpec>(&spec.layer_specs[layer].mixer);
    if (own == nullptr) continue;
    const auto fusion = [&](TensorRole grouped) {
      return base.find(weight_name(grouped, layer)) != nullptr ? Fusion::ByKeyHead : Fusion::Apart;
    };
    own->inputs = fusion(GroupedDeltaInputs);
    own->gates = fusion(GroupedBetaAlpha);
  }
  return spec;
}

}  // namespace

AdapterTargets::AdapterTargets(const Checkpoint& base, Names names)
    : spec_(spec_for_adapters(base)), names_(names) {
  std::map<std::string, int64_t> stacked_rows;
  for (const TensorSpec& entry : tensor_table(spec_)) {
    if (!takes_adapter(entry.role)) continue;
    Piece piece = {entry, weight_name(entry.role, entry.layer)};
    if (base.find(piece.tensor) == nullptr && entry.role != TensorRole::Head) {
      piece.tensor = weight_name(stacked_role(entry.role), entry.layer);
      if (base.find(piece.tensor) == nullptr) continue;
      piece.first_row = stacked_rows[piece.tensor];
      stacked_rows[piece.tensor] += entry.shape[0];
    }
    modules_[names == Names::Gguf ? entry.name : entry.hf_name] = {
        entry.shape[0], entry.shape[1], {piece}};
    if (names == Names::Transformers) add_parts_of_modules(piece);
  }
  if (names != Names::Gguf) return;
  for (const auto& [tensor, rows] : stacked_rows) {
    modules_[tensor.substr(0, tensor.rfind('.'))] = {
        rows, row_length(base.find(tensor)->shape), {{.tensor = tensor}}};
  }
}

/// Some of transformers' modules are two matrices here.
void AdapterTargets::add_parts_of_modules(const Piece& piece) {
  using enum TensorRole;
  const TensorSpec& entry = piece.entry;
  const auto add = [&](const std::string& name, RowRuns rows) {
    Module& module = modules_[name];
    module.rows += entry.shape[0];
    module.cols = entry.shape[1];
    module.pieces.push_back({entry, piece.tensor, piece.first_row, std::move(rows)});
  };
  if (const std::string pair = pair_module_of(entry); !pair.empty()) {
    add(pair, {{modules_[pair].rows, entry.shape[0]}});
  } else if (entry.role == QueryKeyValue || entry.role == OutputGate) {
    const auto& own = std::get<DeltaNetSpec>(spec_.layer_specs[entry.layer].mixer);
    const RowRuns all = ungrouped_inputs(own);
    const auto gates = all.end() - own.key_heads;
    add(hf_name_of(spec_, GroupedDeltaInputs, entry.layer),
        entry.role == OutputGate ? RowRuns(gates, all.end()) : RowRuns(all.begin(), gates));
  }
}

const AdapterTargets::Module& AdapterTargets::find(const std::string& name) const {
  if (const auto found = modules_.find(name); found != modules_.end()) return found->second;
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  check(!has("embed_tokens") && !has("token_embd"), "LoRA on the embedding is not supported");
  check(!has("experts") && !has("_exps") && !has("_moe."), "LoRA on experts is not supported");
  check(!has("kv_b_proj") && !has("attn_k_b") && !has("attn_v_b"),
        "LoRA on the keys and values of latent attention is not supported");
  fail("it is no matrix of this {} model of {} layers", spec_.architecture, spec_.layers);
}

void AdapterTargets::place(const Module& module, const LowRankUpdate& update, Adapter& to) const {
  for (const Piece& piece : module.pieces) {
    LowRankUpdate own = update;
    own.first_row = piece.first_row;
    if (!piece.rows.empty()) own.b = with_rows(own.b, piece.rows);
    if (names_ == Names::Transformers) {
      // Only this one has its columns reordered, and no rows.
      CheckpointTensor& moved = piece.entry.role == TensorRole::DeltaOutput ? own.a : own.b;
      moved = in_gguf_form(moved, piece.entry, spec_, false);
    }
    to.updates.emplace(piece.tensor, std::move(own));
  }
}

}  // namespace packdot
