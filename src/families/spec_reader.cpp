#include "families/spec_reader.h"

#include <cmath>
#include <limits>

#include "core/check.h"
#include "ops/op.h"

namespace packdot {
namespace {

constexpr int kMostPositions = std::numeric_limits<int>::max();
constexpr std::string_view kWindow = "attention.sliding_window";
constexpr std::string_view kPattern = "attention.sliding_window_pattern";

/// llama.cpp's converter writes this key both for transformers' attention_factor, which replaces
/// YaRN's magnitude, and for attn_factor, which multiplies it. Only the second is ever below 1.
double yarn_gain(const Declarations& keys, const RopeSettings& rope) {
  const double stated = keys.real("rope.scaling.yarn_attn_factor", 1);
  if (stated <= 1) return stated == 0 ? 1 : stated;
  check(std::abs(stated - rope_table(rope).magnitude) < 1e-4,
        "rope.scaling.yarn_attn_factor is {}, which may either replace YaRN's magnitude or "
        "multiply it: run or convert the model's folder, which tells",
        stated);
  return 1;
}

}  // namespace

RopeSettings SpecReader::rope(int head_size, bool partial, bool truncated) const {
  if (!partial) keys.expect("rope.dimension_count", head_size);
  RopeSettings rope = {.head_size = keys.count("rope.dimension_count", head_size, head_size),
                       .base = keys.real("rope.freq_base", 10000)};

  const std::string type = keys.text("rope.scaling.type", "linear");
  // Older files have the second key, and converters write 0 for "no scaling".
  const double factor = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1));
  rope.factor = factor == 0 ? 1 : factor;
  if (type == "linear") {
    rope.scaling = RopeScaling::Linear;
  } else if (type == "yarn") {
    rope.scaling = RopeScaling::Yarn;
    rope.original_context =
        keys.count("rope.scaling.original_context_length", kMostPositions, spec.trained_context);
    keys.expect("rope.scaling.yarn_beta_fast", 32);
    keys.expect("rope.scaling.yarn_beta_slow", 1);
    keys.expect("rope.scaling.yarn_ext_factor", 1);
    rope.truncate = keys.flag("rope.scaling.yarn_truncate", truncated);
    rope.gain = yarn_gain(keys, rope);
  } else {
    check(type == "none", "the RoPE scaling '{}' is not supported, only none, linear and yarn",
          type.substr(0, 100));
  }
  if (const double gain = keys.real("rope.scaling.attn_factor", 0); gain > 0) rope.gain *= gain;
  keys.ignore({"rope.scaling.finetuned", "rope.scaling.original_context_length",
               "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"});
  return rope;
}

SpecReader::SpecReader(const Metadata& metadata, const std::string& architecture)
    : keys(metadata, architecture + ".") {
  spec.architecture = architecture;
  spec.layers = keys.count("block_count", kMostLayers);
  spec.width = keys.count("embedding_length", kMostWidth);
  spec.trained_context = keys.count("context_length", kMostPositions);
  spec.norm_eps = static_cast<float>(keys.real("attention.layer_norm_rms_epsilon"));
  keys.expect_flag("attention.causal", true);
  keys.expect_flag("is_causal", true);
  keys.ignore({"attention.layer_norm_epsilon", "pooling_type", "tensor_data_layout", "vocab_size"});
}

void SpecReader::set_draft_layers_aside() {
  constexpr std::string_view kDraftLayers = "nextn_predict_layers";
  if (keys.real(kDraftLayers, 0) == 0) return;
  spec.draft_layers = keys.count(kDraftLayers, spec.layers - 1);
  spec.layers -= spec.draft_layers;
}

AttentionSpec SpecReader::attention(RopePairing pairing, bool partial) {
  spec.heads = keys.count("attention.head_count", kMostHeads);
  spec.kv_heads = keys.count("attention.head_count_kv", kMostHeads, spec.heads);
  check(spec.heads % spec.kv_heads == 0,
        "the model's {} heads are not a multiple of its {} KV heads", spec.heads, spec.kv_heads);
  spec.head_size = keys.count("attention.key_length", kMaxHeadSize, spec.width / spec.heads);
  check(!partial || spec.head_size % 2 == 0, "the head size must be even, not {}", spec.head_size);
  keys.expect("attention.value_length", spec.head_size);
  spec.ropes.push_back({rope(spec.head_size, partial), pairing});
  return {.heads = spec.heads,
          .kv_heads = spec.kv_heads,
          .head_size = spec.head_size,
          .scale = static_cast<float>(keys.real("attention.scale", 0)),
          .rope = static_cast<int>(spec.ropes.size()) - 1};
}

IndexSpec SpecReader::index(const AttentionSpec& attention) const {
  const IndexSpec index = {
      .heads = keys.count("attention.indexer.head_count", kMostHeads),
      .head_size = keys.count("attention.indexer.key_length", kMaxIndexHeadSize),
      .chosen = keys.count("attention.indexer.top_k", kMostWidth)};
  const int rotated = spec.ropes[attention.rope].settings.head_size;
  check(index.head_size % 2 == 0 && index.head_size >= rotated,
        "the index's head size must be even and at least the {} channels that turn, not {}",
        rotated, index.head_size);
  return index;
}

MlpSpec SpecReader::mlp() {
  keys.expect("expert_count", 0);
  spec.ffn_width = keys.count("feed_forward_length", kMostWidth);
  return {spec.ffn_width};
}

ExpertsSpec SpecReader::experts(std::string_view width_key) {
  spec.experts = keys.count("expert_count", kMaxExperts);
  spec.chosen_experts = keys.count("expert_used_count", std::min(spec.experts, kMaxChosenExperts));
  spec.ffn_width = keys.count(width_key, kMostWidth);
  keys.ignore({"feed_forward_length"});
  return {.count = spec.experts,
          .chosen = spec.chosen_experts,
          .width = spec.ffn_width,
          .normalize = keys.flag("expert_weights_norm", true)};
}

void SpecReader::add_shared_expert(ExpertsSpec& experts, int width, bool gated) {
  check(experts.count < kMaxExperts && experts.chosen < kMaxChosenExperts,
        "beside a shared expert there may be {} others, of which a token chooses {}",
        kMaxExperts - 1, kMaxChosenExperts - 1);
  experts.shared_width = width;
  experts.shared_gate = gated;
}

void SpecReader::add_sigmoid_experts() {
  constexpr int kSigmoid = 2, kMostShared = 64;
  keys.expect("expert_gating_func", kSigmoid);
  keys.expect("expert_group_count", 1);
  keys.expect("expert_group_used_count", 1);
  ExpertsSpec routed = experts("expert_feed_forward_length");
  routed.scoring = Scoring::Sigmoid;
  routed.choice_bias = true;
  routed.normalize = keys.flag("expert_weights_norm", false);
  routed.scale = keys.factor("expert_weights_scale");
  add_shared_expert(routed, keys.count("expert_shared_count", kMostShared) * routed.width, false);
  const double dense = keys.real("leading_dense_block_count", 0);
  for (int i = 0; i < spec.layers; ++i) {
    spec.layer_specs[i].feed_forward =
        i < dense ? FeedForwardSpec(MlpSpec{keys.count("feed_forward_length", kMostWidth)})
                  : routed;
  }
}

std::vector<bool> SpecReader::windowed_layers(int period) const {
  std::vector<bool> windowed(spec.layers);
  const std::vector<bool>* listed = keys.flags(kPattern);
  if (keys.real(kWindow, 0) == 0) return windowed;
  if (listed != nullptr) {
    check(std::ssize(*listed) == spec.layers, "{}.{} must have a flag for each of the {} layers",
          spec.architecture, kPattern, spec.layers);
    return *listed;
  }
  period = keys.count(kPattern, kMostLayers, period);
  for (int i = 0; i < spec.layers; ++i) windowed[i] = (i + 1) % period != 0;
  return windowed;
}

void SpecReader::repeat(const LayerSpec& layer, bool all_windowed) {
  spec.layer_specs.assign(spec.layers, layer);
  const bool listed = keys.flags(kPattern) != nullptr;
  if (keys.real(kWindow, 0) == 0) return;
  if (!listed && (!all_windowed || keys.has(kPattern))) {
    spec.unplaced_window = keys.count(kWindow, kMostPositions);
    return;
  }
  place_window(listed ? windowed_layers(1) : std::vector(spec.layers, true));
}

void SpecReader::place_window(const std::vector<bool>& windowed) {
  spec.sliding_window = 0;
  for (int i = 0; i < spec.layers; ++i) {
    if (!windowed[i]) continue;
    spec.sliding_window = keys.count(kWindow, kMostPositions);
    std::get<AttentionSpec>(spec.layer_specs[i].mixer).window = spec.sliding_window;
  }
}

}  // namespace packdot
