#include "families/hybrid.h"

#include <algorithm>

#include "core/check.h"
#include "ops/delta_net.h"
#include "ops/op.h"

namespace packdot {
namespace {

constexpr int kUsualInterval = 4;
constexpr const char* kRecurrentLayers = "attention.recurrent_layers";

void import_layer_types(HfConfig& config, bool indexed) {
  const Fields& fields = config.fields;
  const int64_t interval = fields.count("full_attention_interval", kUsualInterval);
  config.set_count("full_attention_interval", interval);
  if (fields.find("layer_types") == nullptr) return;
  std::vector<bool> recurrent;
  for (const nlohmann::json& type : fields.list("layer_types")) {
    check(type == "linear_attention" || type == "full_attention" ||
              (indexed && type == "indexed_attention"),
          "layer_types holds {:.100}, which is not supported", type.dump());
    recurrent.push_back(type == "linear_attention");
  }
  const int64_t layers = fields.count("num_hidden_layers");
  check(std::ssize(recurrent) == layers, "layer_types has {} entries for {} layers",
        recurrent.size(), layers);
  config.set(kRecurrentLayers, recurrent);
}

std::vector<bool> recurrent_layers(const SpecReader& model) {
  const ModelSpec& spec = model.spec;
  const int interval = model.keys.count("full_attention_interval", kMostLayers, kUsualInterval);
  if (model.keys.has(kRecurrentLayers)) {
    const std::vector<bool>* listed = model.keys.flags(kRecurrentLayers);
    check(listed != nullptr && std::ssize(*listed) == spec.layers + spec.draft_layers,
          "{}.{} must have a flag for each of the {} layers", spec.architecture, kRecurrentLayers,
          spec.layers + spec.draft_layers);
    return *listed;
  }
  std::vector<bool> recurrent(spec.layers);
  for (int i = 0; i < spec.layers; ++i) recurrent[i] = (i + 1) % interval != 0;
  return recurrent;
}

}  // namespace

void import_hybrid(HfConfig& config, bool qwen4) {
  const Fields& fields = config.fields;
  config.read_decoder({.context = 32768, .head_size = 256, .rotated = qwen4 ? 1 : 0.25});
  config.read_attention_biases();
  import_layer_types(config, qwen4);
  const int64_t size = fields.count("linear_key_head_dim", 128);
  const int64_t heads = fields.count("linear_num_value_heads", 32);
  check_count("linear_key_head_dim", size, kMaxDeltaHeadSize);
  check_count("linear_num_value_heads", heads, kMostHeads);
  check(fields.count("linear_value_head_dim", 128) == size,
        "linear_value_head_dim must equal linear_key_head_dim");
  config.set_count("ssm.conv_kernel", fields.count("linear_conv_kernel_dim", DeltaNet::kTaps));
  config.set_count("ssm.state_size", size);
  config.set_count("ssm.group_count", fields.count("linear_num_key_heads", 16));
  config.set_count("ssm.time_step_rank", heads);
  config.set_count("ssm.inner_size", heads * size);

  check(fields.flag("attn_output_gate", true),
        "attention without its gate (attn_output_gate) is not supported");
  const std::string gate = fields.text("output_gate_type", "silu");
  check(gate == "silu" || gate == "swish" || (qwen4 && gate == "sigmoid"),
        "output_gate_type {:.100} is not supported, only silu{}", gate,
        qwen4 ? " and sigmoid" : "");
  if (qwen4) config.set("ssm.sigmoid_gate", gate == "sigmoid");
  config.centred_norms = true;
  config.skipped = {"model.visual.", "visual.", "vision_tower."};
  if (qwen4) config.skipped.emplace_back("mtp.");
}

void import_hybrid_experts(HfConfig& config) {
  const Fields& fields = config.fields;
  config.read_experts();
  config.set_count("expert_feed_forward_length", fields.count("moe_intermediate_size", 512));
  config.set_count("expert_shared_feed_forward_length",
                   fields.count("shared_expert_intermediate_size", 512));
  config.refuse_dense_layers();
}

void describe_hybrid(SpecReader& model, DeltaNetSpec mixer, const FeedForwardSpec& feed_forward) {
  const Declarations& keys = model.keys;
  ModelSpec& spec = model.spec;
  model.set_draft_layers_aside();
  AttentionSpec attention = model.attention(RopePairing::Halves, true);
  attention.qk_norm = attention.gated = true;
  keys.ignore({"rope.dimension_sections"});  // text has the same position on every axis

  keys.expect("ssm.conv_kernel", DeltaNet::kTaps);
  mixer.head_size = keys.count("ssm.state_size", kMaxDeltaHeadSize);
  mixer.heads = keys.count("ssm.time_step_rank", kMostHeads);
  mixer.key_heads = keys.count("ssm.group_count", kMostHeads);
  keys.expect("ssm.inner_size", static_cast<double>(mixer.value_width()));
  check(mixer.head_size % 16 == 0, "DeltaNet's head size must be a multiple of 16, not {}",
        mixer.head_size);
  check(mixer.heads % mixer.key_heads == 0,
        "DeltaNet's {} value heads are not a multiple of its {} key heads", mixer.heads,
        mixer.key_heads);

  const std::vector<bool> recurrent = recurrent_layers(model);
  spec.layer_specs.assign(spec.layers, {attention, feed_forward});
  for (int i = 0; i < spec.layers; ++i) {
    if (!recurrent[i]) continue;
    spec.layer_specs[i].mixer = mixer;
    ++spec.recurrent_layers;
  }
  check(spec.recurrent_layers < spec.layers,
        "a model without any attention layer is not supported");
  spec.feed_forward_norm = TensorRole::PostAttentionNorm;
  spec.mtp_layer = {attention, feed_forward};
}

void declare_mtp_layer(HfConfig& config, const ModelSpec& spec) {
  config.set_count("block_count", spec.layers + 1);
  config.set_count("nextn_predict_layers", 1);
  if (config.fields.find("layer_types") == nullptr) return;
  std::vector<bool> recurrent(spec.layers + 1);
  for (int i = 0; i < spec.layers; ++i)
    recurrent[i] = std::holds_alternative<DeltaNetSpec>(spec.layer_specs[i].mixer);
  config.set(kRecurrentLayers, recurrent);
}

ExpertsSpec hybrid_experts(SpecReader& model) {
  ExpertsSpec experts = model.experts("expert_feed_forward_length");
  SpecReader::add_shared_expert(
      experts, model.keys.count("expert_shared_feed_forward_length", SpecReader::kMostWidth), true);
  return experts;
}

}  // namespace packdot
