#include "packdot/model_spec.h"

#include "core/check.h"
#include "families/family.h"
#include "families/rotation.h"
#include "families/tensor_table.h"
#include "io/tokenizer_keys.h"
#include "models/draft/sources.h"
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
  for (int layer = 0; layer < std::ssize(spec.layer_specs); ++layer) {
    const auto has = [&](TensorRole role) { return index.has(weight_name(role, layer)); };
    const auto fusion = [&](TensorRole stacked, TensorRole grouped) {
      return has(stacked) ? Fusion::Stacked : has(grouped) ? Fusion::ByKeyHead : Fusion::Apart;
    };
    auto& [mixer, feed_forward] = spec.layer_specs[layer];
    if (auto* attention = std::get_if<AttentionSpec>(&mixer)) {
      attention->fused = has(QueryKeyValue) && attention->cache_of < 0;
      attention->values_from_keys = attention->value_norm && !attention->fused && !has(Value);
    }
    spec.streams.fused = has(MixerStreamDownAndInject);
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

/// Also finds how many rows the table has.
void check_ngrams(const TensorIndex& index, NgramSpec& ngrams, int vocabulary) {
  const std::vector<int64_t>& shape = index.find(weight_name(TensorRole::LayerEmbeddings)).shape;
  ngrams.rows = shape.empty() ? 0 : shape.front();
  check(std::ssize(ngrams.multipliers) == ngrams.longest &&
            std::ssize(ngrams.offsets) == ngrams.heads() &&
            std::ssize(ngrams.sizes) == ngrams.heads(),
        "the table of n-grams needs {} multipliers, and {} offsets and sizes", ngrams.longest,
        ngrams.heads());
  // transformers hashes in signed integers, and chooses the multipliers so that none overflows.
  for (const int64_t multiplier : ngrams.multipliers) {
    check(multiplier >= 0 && multiplier <= INT64_MAX / vocabulary,
          "the n-grams' multiplier {} is out of range", multiplier);
  }
  for (int head = 0; head < ngrams.heads(); ++head) {
    check(ngrams.offsets[head] >= 0 && ngrams.sizes[head] > 0 &&
              ngrams.sizes[head] <= ngrams.rows - ngrams.offsets[head],
          "head {} of the n-grams lies outside the table's {} rows", head, ngrams.rows);
  }
}

/// Those of the drafting layers, and the keys and values of layers that read another's.
void skip_idle_tensors(TensorIndex& index, const ModelSpec& spec) {
  using enum TensorRole;
  for (int layer = 0; layer < spec.draft_layers; ++layer)
    index.skip(fmt::format("blk.{}.", spec.layers + layer));
  for (int layer = 0; layer < spec.layers; ++layer) {
    const auto* own = std::get_if<AttentionSpec>(&spec.layer_specs[layer].mixer);
    if (own == nullptr || own->cache_of < 0) continue;
    for (const TensorRole role : {Key, Value, KeyNorm}) index.skip(tensor_name(role, layer) + ".");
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
    if (spec.biased.contains(tensor.role)) {
      finite_floats(
          index.take(tensor.name + ".bias", {tensor.shape.begin(), tensor.shape.end() - 1}));
    } else if (role.is_projection()) {
      check_bias(index, tensor.role, tensor.layer, tensor.shape[0]);
    }
  }
  skip_idle_tensors(index, spec);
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
  if (index.has("rope_freqs.weight") || spec.needs_rope_divisors)
    rope.divisors = index.floats("rope_freqs.weight", rope.head_size / 2);
  for (const RopeSpec& each : spec.ropes) rope_table(each.settings);  // refuses what it cannot make
  if (spec.ngrams.layer >= 0) check_ngrams(index, spec.ngrams, spec.vocabulary);
  check_tensors(index, spec);
  check_rotation(spec);
  return spec;
}

ModelSpec with_mtp(ModelSpec spec, const Checkpoint& checkpoint) {
  check(spec.mtp_layer.has_value(), "packdot cannot run an MTP head of a {} model",
        spec.architecture);
  TensorIndex index(checkpoint);
  check(spec.draft_layers > 0 && index.has(weight_name(TensorRole::MtpProjection, spec.layers)),
        "the model has no MTP head");
  spec.layer_specs.push_back(*spec.mtp_layer);
  find_fusions(index, spec);
  check_tensors(index, spec);
  check_rotation(spec);
  return spec;
}

}  // namespace packdot
