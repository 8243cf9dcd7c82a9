// Prompts, steps, both at once and drafts, for the families with more than attention and an MLP.
// tests/python holds a whole pass of each to transformers.
#include <gmock/gmock.h>

#include "families/family.h"
#include "families/tensor_table.h"
#include "models/budget.h"
#include "models/rollback.h"
#include "support/warnings.h"

namespace packdot {
namespace {

using Keys = std::vector<Metadata::Entry>;

Checkpoint tiny_family(const std::string& architecture, Keys keys) {
  keys.insert(keys.begin(), {{"block_count", 2U},
                             {"context_length", 512U},
                             {"embedding_length", 64U},
                             {"feed_forward_length", 96U},
                             {"attention.head_count", 4U},
                             {"attention.head_count_kv", 2U},
                             {"attention.layer_norm_rms_epsilon", 1e-5F},
                             {"expert_count", 4U},
                             {"expert_used_count", 2U},
                             {"expert_feed_forward_length", 64U}});
  Metadata metadata;
  metadata.set("general.architecture", architecture);
  for (const auto& [key, value] : keys) metadata.set(architecture + "." + key, value);
  ModelSpec spec = spec_of(metadata);
  spec.vocabulary = kVocabulary;
  spec.ngrams.rows = 64;
  std::vector<CheckpointTensor> tensors;
  for (const TensorSpec& tensor : tensor_table(spec)) {
    if (tensor.role == TensorRole::Value && spec.post_norms && tensor.layer == 1)
      continue;  // K = V
    tensors.push_back({weight_name(tensor.role, tensor.layer), tensor.shape});
    if (spec.biased.contains(tensor.role))
      tensors.push_back({tensor.name + ".bias", {tensor.shape.begin(), tensor.shape.end() - 1}});
  }
  Checkpoint checkpoint = with_random_values(tensors);
  checkpoint.metadata = metadata;
  if (spec.needs_rope_divisors)
    set_tensor(checkpoint, "rope_freqs.weight", {256}, std::vector(256, 1.0F));
  for (const TensorSpec& tensor : tensor_table(spec)) {
    // Gemma's scores have no scale but this, and a rate of decay is negative.
    const bool scales = tensor.role == TensorRole::QueryNorm && spec.post_norms;
    if (!scales && tensor.role != TensorRole::DecayRates) continue;
    set_tensor(checkpoint, weight_name(tensor.role, tensor.layer), tensor.shape,
               std::vector(tensor.shape[0], scales ? 0.06F : -0.1F));
  }
  return checkpoint;
}

Keys with_sigmoid_experts(Keys keys) {
  keys.insert(
      keys.end(),
      {{"expert_shared_count", 1U}, {"expert_weights_norm", true}, {"rope.dimension_count", 64U}});
  return keys;
}

class FamilyPasses : public OnEveryDevice {
 protected:
  void expect_the_logits_of_one_pass(const Checkpoint& checkpoint, int length,
                                     const KvOptions& kv = {}) {
    expect_the_logits_on(device(), device(), checkpoint, length, kv);
    // Neither can read the other's memory, so this also shows that no tensor is left behind.
    if (device().kind() == DeviceKind::Host) return;
    const Device both = Device::open(device().info().name + "+cpu");
    expect_the_logits_on(both, both, checkpoint, length, kv);
  }

  /// On a GPU that has room for that share of the weights. Returns what it says of the rest.
  std::string expect_the_same_in_part(const Checkpoint& checkpoint, int length, double share) {
    return warnings_of([&] {
      expect_the_logits_on(with_room_for(share, device(), checkpoint, kTwo),
                           with_room_for(share, device(), checkpoint), checkpoint, length, {});
    });
  }

  void expect_experts_to_give_way_first(const Checkpoint& checkpoint, int length) {
    if (device().kind() == DeviceKind::Host) return;
    double all = 0, kept = 0;
    for (const CheckpointTensor& tensor : checkpoint.tensors) {
      const auto has = [&](const char* part) {
        return tensor.name.find(part) != std::string::npos;
      };
      const auto bytes = static_cast<double>(tensor.nbytes);
      all += bytes;
      kept += has("token_embd") ? 0 : has("_exps.weight") ? bytes / 2 : 1.05 * bytes;
    }
    EXPECT_THAT(expect_the_same_in_part(checkpoint, length, kept / all),
                testing::AllOf(testing::HasSubstr("the experts of"),
                               testing::Not(testing::HasSubstr("dense"))));
    EXPECT_THAT(expect_the_same_in_part(checkpoint, length, 0),
                testing::HasSubstr("the output head"));
  }

  static inline const ModelOptions kTwo = {.sequences = 2, .batch_tokens = 128};

  /// Two sequences take turns at long and short pieces of the same text. Then one has drafts.
  static void expect_the_logits_on(const Device& for_two, const Device& for_one,
                                   const Checkpoint& checkpoint, int length, const KvOptions& kv) {
    const std::vector<Token> tokens = random_tokens(length);
    LanguageModel whole(checkpoint, Device::open("cpu"), {.kv = kv});
    const Logits expected = run_alone(whole, tokens);

    LanguageModel model(checkpoint, for_two,
                        {.sequences = kTwo.sequences, .batch_tokens = kTwo.batch_tokens, .kv = kv});
    std::array sequences = {model.new_sequence(), model.new_sequence()};
    const auto most = static_cast<size_t>(length) - 40;
    std::vector<float> errors;
    for (const std::array<size_t, 2>& counts : std::vector<std::array<size_t, 2>>{{most, 3},
                                                                                  {1, most},
                                                                                  {1, 1},
                                                                                  {1, 1},
                                                                                  {1, 1},
                                                                                  {1, 1},
                                                                                  {1, 9},
                                                                                  {20, 1},
                                                                                  {1, 1},
                                                                                  {1, 1}}) {
      const auto next = [&](size_t s) {
        return ModelInput{&sequences[s],
                          Tokens(tokens).subspan(sequences[s].tokens().size(), counts[s])};
      };
      const Logits found = model.logits({{next(0), next(1)}});
      for (const size_t s : {0, 1})
        errors.push_back(
            distance(rows(found, s), rows(expected, sequences[s].tokens().size() - 1)));
    }
    // Rounding may tip one close choice of experts or of blocks, and a code to its neighbour.
    const auto expect_close = [&](std::vector<float> all) {
      std::ranges::sort(all);
      EXPECT_LT(all.rbegin()[1], (kv.keys.mode == PageMode::Affine ? 10 : 2) * kFloatBound);
    };
    expect_close(errors);
    LanguageModel drafted(checkpoint, for_one, {.kv = kv});
    const int page_end = length / 64 * 64;
    expect_close(errors_after_rollbacks(drafted, whole, page_end - 10, page_end + 10));
  }

  /// As WebGPU does, when it loads the model.
  bool refuses(const Checkpoint& checkpoint) {
    if (!device().uses_handles()) return false;
    EXPECT_THROW(LanguageModel(checkpoint, device()), Error);
    return true;
  }
};

INSTANTIATE_TEST_SUITE_P(, FamilyPasses, testing::ValuesIn(list_devices()), device_name);

TEST_P(FamilyPasses, Gemma4) {
  const Checkpoint checkpoint = tiny_family("gemma4", {{"block_count", 4U},
                                                       {"attention.key_length", 512U},
                                                       {"attention.key_length_swa", 64U},
                                                       {"attention.sliding_window", 24U},
                                                       {"attention.sliding_window_pattern", 2U},
                                                       {"attention.shared_kv_layers", 2U},
                                                       {"embedding_length_per_layer_input", 32U},
                                                       {"final_logit_softcapping", 3.0F}});
  expect_the_logits_of_one_pass(checkpoint, 140);
  expect_the_logits_of_one_pass(checkpoint, 140, kv_preset("affine8"));
  expect_experts_to_give_way_first(checkpoint, 140);
}

TEST_P(FamilyPasses, GptOss) {
  const Checkpoint checkpoint =
      tiny_family("gpt-oss", {{"attention.key_length", 64U}, {"attention.sliding_window", 24U}});
  expect_the_logits_of_one_pass(checkpoint, 140);
  expect_experts_to_give_way_first(checkpoint, 140);
}

TEST_P(FamilyPasses, Glm) {
  const Checkpoint checkpoint =
      tiny_family("deepseek2", with_sigmoid_experts({{"attention.head_count_kv", 1U},
                                                     {"attention.key_length", 576U},
                                                     {"attention.kv_lora_rank", 512U},
                                                     {"attention.q_lora_rank", 32U},
                                                     {"attention.key_length_mla", 96U},
                                                     {"attention.value_length_mla", 32U}}));
  if (refuses(checkpoint)) return;
  expect_the_logits_of_one_pass(checkpoint, 140);
  expect_the_logits_of_one_pass(checkpoint, 140, kv_preset("affine8"));
  // Padding makes its narrow heads far larger than in the file, so more than experts gives way.
  if (device().kind() != DeviceKind::Host) {
    EXPECT_THAT(expect_the_same_in_part(checkpoint, 140, 0.7),
                testing::HasSubstr("the experts of"));
  }
  EXPECT_EQ(LanguageModel(checkpoint, device()).kv_bytes_per_token(), 2 * 576 * 2);
}

TEST_P(FamilyPasses, MiniMax) {
  const Checkpoint checkpoint =
      tiny_family("minimax-m3", with_sigmoid_experts({{"attention.key_length", 128U},
                                                      {"attention.indexer.head_count", 2U},
                                                      {"attention.indexer.key_length", 128U},
                                                      {"attention.indexer.top_k", 2U},
                                                      {"attention.indexer.local_blocks", 1U}}));
  if (refuses(checkpoint)) return;
  expect_the_logits_of_one_pass(checkpoint, 340);
  expect_experts_to_give_way_first(checkpoint, 340);
}

TEST_P(FamilyPasses, Qwen4) {
  const Checkpoint checkpoint =
      tiny_family("qwen4exp", {{"attention.key_length", 256U},
                               {"rope.dimension_count", 64U},
                               {"full_attention_interval", 2U},
                               {"ssm.state_size", 32U},
                               {"ssm.time_step_rank", 4U},
                               {"ssm.group_count", 2U},
                               {"expert_shared_feed_forward_length", 64U},
                               {"hyper_connection.count", 4U},
                               {"hyper_connection.low_rank", 32U},
                               {"attention.indexer.head_count", 4U},
                               {"attention.indexer.key_length", 128U},
                               {"attention.indexer.top_k", 48U},
                               {"attention.compress_ratios", std::vector{0, 4}},
                               {"ple.layers", std::vector{0}},
                               {"ple.ngram_size", 3U},
                               {"ple.heads_per_ngram", 1U},
                               {"ple.conv_kernel", 4U},
                               {"ple.eos_token_id", 5U},
                               {"embedding_length_per_layer_input", 32U},
                               {"ple.layer_multipliers", std::vector{1001, 70003, 900007}},
                               {"ple.head_offsets", std::vector{0, 29}},
                               {"ple.head_vocab_sizes", std::vector{29, 31}}});
  if (refuses(checkpoint)) return;
  expect_the_logits_of_one_pass(checkpoint, 140);
  expect_the_logits_of_one_pass(checkpoint, 140, kv_preset("affine8"));
  expect_experts_to_give_way_first(checkpoint, 140);
}

}  // namespace
}  // namespace packdot
