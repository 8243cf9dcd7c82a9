#include "packdot/model_spec.h"

#include "core/check.h"
#include "families/family.h"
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

void check_tensors(TensorIndex& index, const ModelSpec& spec) {
  for (const TensorSpec& tensor : tensor_table(spec)) {
    const std::string name = tensor.name + ".weight";
    if (tensor.shape.size() == 1) {
      index.floats(name, tensor.shape[0]);
    } else {
      index.take(name, tensor.shape);
    }
    if (info_of(tensor.role).may_have_bias())
      check_bias(index, tensor.role, tensor.layer, tensor.shape[0]);
  }
  if (spec.tied) check_bias(index, TensorRole::Head, -1, spec.vocabulary);
  index.expect_no_others(fmt::format("a {} model of {} layers", spec.architecture, spec.layers));
}

}  // namespace

ModelSpec model_spec(const Checkpoint& checkpoint) {
  ModelSpec spec = spec_of(checkpoint.metadata);
  spec.vocabulary = vocabulary_of(checkpoint);
  TensorIndex index(checkpoint);
  const auto has = [&](TensorRole role, int layer) {
    return index.has(tensor_name(role, layer) + ".weight");
  };
  spec.tied = !has(TensorRole::Head, -1);
  for (int i = 0; i < spec.layers; ++i) {
    if (auto* experts = std::get_if<ExpertsSpec>(&spec.layer_specs[i].feed_forward)) {
      experts->fused = has(TensorRole::ExpertGatesAndUps, i);
    }
  }
  RopeSettings& rope = spec.ropes.front().settings;
  if (index.has("rope_freqs.weight"))
    rope.divisors = index.floats("rope_freqs.weight", rope.head_size / 2);
  for (const RopeSpec& each : spec.ropes) rope_table(each.settings);  // refuses what it cannot make
  check_tensors(index, spec);
  return spec;
}

}  // namespace packdot
