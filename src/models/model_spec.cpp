#include "packdot/model_spec.h"

#include "core/check.h"
#include "families/family.h"
#include "families/rotation.h"
#include "families/tensor_table.h"
#include "io/tokenizer_keys.h"
#include "models/tensor_index.h"

namespace packdot {
namespace {

int vocabulary_of(const Checkpoint& checkpoint) {
  constexpr int kMostVocabulary = 1 << 24;
  const CheckpointTensor* table = checkpoint.find("token_embd.weight");
  check(table != nullptr, "the model has no tensor token_embd.weight");
  const int64_t rows = table->shape.size() == 2 ? table->shape[0] : 0;
  check(rows >= 1 && rows <= kMostVocabulary,
        "tensor token_embd.weight must be a matrix of 1 to {} rows", kMostVocabulary);
  if (const auto* tokens = checkpoint.metadata.texts(tokenizer_keys::kTokens)) {
    check(std::ssize(*tokens) <= rows,
          "the vocabulary has {} tokens, but tensor token_embd.weight only {} rows", tokens->size(),
          rows);
  }
  return static_cast<int>(rows);
}

/// A bias is optional, but one that the first layer has cannot be missing from another.
void check_bias(TensorIndex& index, TensorRole role, int layer, int64_t size) {
  const std::string name = tensor_name(role, layer) + ".bias";
  if (index.has(name) || index.has(tensor_name(role, 0) + ".bias")) index.floats(name, size);
}

/// Which of the forms that converters write each layer has.
void find_fusions(const TensorIndex& index, ModelSpec& spec) {
  using enum TensorRole;
  for (int layer = 0; layer < spec.layers; ++layer) {
    const auto has = [&](TensorRole role) { return index.has(weight_name(role, layer)); };
    const auto fusion = [&](TensorRole stacked, TensorRole grouped) {
      return has(stacked) ? Fusion::Stacked : has(grouped) ? Fusion::ByKeyHead : Fusion::Apart;
    };
    auto& [mixer, feed_forward] = spec.layer_specs[layer];
    if (auto* attention = std::get_if<AttentionSpec>(&mixer)) attention->fused = has(QueryKeyValue);
    if (auto* delta_net = std::get_if<DeltaNetSpec>(&mixer)) {
      delta_net->inputs = fusion(DeltaInputs, GroupedDeltaInputs);
      delta_net->gates = fusion(BetaAlpha, GroupedBetaAlpha);
      check(delta_net->order == HeadOrder::Grouped ||
                !(has(GroupedDeltaInputs) || has(GroupedBetaAlpha)),
            "a {} model has no tensors that are grouped by key head, as those of layer {} are",
            spec.architecture, layer);
    }
    if (auto* experts = std::get_if<ExpertsSpec>(&feed_forward))
      experts->fused = has(ExpertGatesAndUps);
  }
}

void check_tensors(TensorIndex& index, const ModelSpec& spec) {
  for (TensorSpec& tensor : tensor_table(spec)) {
    const std::string name = weight_name(tensor.role, tensor.layer);
    const RoleInfo& role = info_of(tensor.role);
    if (const size_t rank = index.find(name).shape.size(); rank != role.rank && role.has_rank(rank))
      tensor.shape.insert(tensor.shape.begin(), 1);
    const CheckpointTensor& stored = index.take(name, tensor.shape);
    if (role.rank == 1) finite_floats(stored);
    if (role.is_projection()) check_bias(index, tensor.role, tensor.layer, tensor.shape[0]);
  }
  for (int layer = 0; layer < spec.draft_layers; ++layer)
    index.skip(fmt::format("blk.{}.", spec.layers + layer));
  if (spec.tied) check_bias(index, TensorRole::Head, -1, spec.vocabulary);
  index.expect_no_others(fmt::format("a {} model of {} layers", spec.architecture, spec.layers));
}

}  // namespace

ModelSpec model_spec(const Checkpoint& checkpoint) {
  ModelSpec spec = spec_of(checkpoint.metadata);
  spec.vocabulary = vocabulary_of(checkpoint);
  TensorIndex index(checkpoint);
  spec.tied = !index.has(weight_name(TensorRole::Head));
  find_fusions(index, spec);
  RopeSettings& rope = spec.ropes.front().settings;
  if (index.has("rope_freqs.weight"))
    rope.divisors = index.floats("rope_freqs.weight", rope.head_size / 2);
  for (const RopeSpec& each : spec.ropes) rope_table(each.settings);  // refuses what it cannot make
  check_tensors(index, spec);
  check_rotation(spec);
  return spec;
}

}  // namespace packdot
