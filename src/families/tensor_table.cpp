#include "families/tensor_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace packdot {
namespace {

// clang-format off
constexpr auto kRoles = std::to_array<RoleInfo>({
    {TensorRole::Embedding,          "token_embd",          "model.embed_tokens",          2},
    {TensorRole::OutputNorm,         "output_norm",         "model.norm",                  1},
    {TensorRole::Head,               "output",              "lm_head",                     2},
    {TensorRole::AttentionNorm,      "attn_norm",           "input_layernorm",             1},
    {TensorRole::Query,              "attn_q",              "self_attn.q_proj",            2},
    {TensorRole::Key,                "attn_k",              "self_attn.k_proj",            2},
    {TensorRole::Value,              "attn_v",              "self_attn.v_proj",            2},
    {TensorRole::QueryKeyValue,      "attn_qkv",            "linear_attn.in_proj_qkv",     2},
    {TensorRole::QueryNorm,          "attn_q_norm",         "self_attn.q_norm",            1},
    {TensorRole::KeyNorm,            "attn_k_norm",         "self_attn.k_norm",            1},
    {TensorRole::AttentionOutput,    "attn_output",         "self_attn.o_proj",            2},
    {TensorRole::OutputGate,         "attn_gate",           "linear_attn.in_proj_z",       2},
    {TensorRole::DeltaInputs,        "attn_qkv_gate",       "",                            2},
    {TensorRole::GroupedDeltaInputs, "ssm_in",              "linear_attn.in_proj_qkvz",    2},
    {TensorRole::Beta,               "ssm_beta",            "linear_attn.in_proj_b",       2},
    {TensorRole::Alpha,              "ssm_alpha",           "linear_attn.in_proj_a",       2},
    {TensorRole::BetaAlpha,          "ssm_beta_alpha",      "",                            2},
    {TensorRole::GroupedBetaAlpha,   "ssm_ba",              "linear_attn.in_proj_ba",      2},
    {TensorRole::Convolution,        "ssm_conv1d",          "linear_attn.conv1d",          2},
    {TensorRole::DecayRates,         "ssm_a",               "linear_attn.A_log",           1, true},
    {TensorRole::AlphaBias,          "ssm_dt.bias",         "linear_attn.dt_bias",         1, true},
    {TensorRole::DeltaNorm,          "ssm_norm",            "linear_attn.norm",            1},
    {TensorRole::DeltaOutput,        "ssm_out",             "linear_attn.out_proj",        2},
    {TensorRole::FeedForwardNorm,    "ffn_norm",            "post_attention_layernorm",    1},
    {TensorRole::PostAttentionNorm,  "post_attention_norm", "post_attention_layernorm",    1},
    {TensorRole::Gate,               "ffn_gate",            "mlp.gate_proj",               2},
    {TensorRole::Up,                 "ffn_up",              "mlp.up_proj",                 2},
    {TensorRole::Down,               "ffn_down",            "mlp.down_proj",               2},
    {TensorRole::Router,             "ffn_gate_inp",        "mlp.gate",                    2},
    {TensorRole::ExpertGates,        "ffn_gate_exps",       "mlp.experts.gate_proj",       3},
    {TensorRole::ExpertUps,          "ffn_up_exps",         "mlp.experts.up_proj",         3},
    {TensorRole::ExpertGatesAndUps,  "ffn_gate_up_exps",    "mlp.experts.gate_up_proj",    3},
    {TensorRole::ExpertDowns,        "ffn_down_exps",       "mlp.experts.down_proj",       3},
    {TensorRole::SharedRouter,       "ffn_gate_inp_shexp",  "mlp.shared_expert_gate",      1},
    {TensorRole::SharedGate,         "ffn_gate_shexp",      "mlp.shared_expert.gate_proj", 2},
    {TensorRole::SharedUp,           "ffn_up_shexp",        "mlp.shared_expert.up_proj",   2},
    {TensorRole::SharedDown,         "ffn_down_shexp",      "mlp.shared_expert.down_proj", 2},
});
// clang-format on
static_assert(std::ranges::is_sorted(kRoles, {}, &RoleInfo::role) &&
              kRoles.size() == static_cast<size_t>(kRoles.back().role) + 1);

/// One overload for each kind of block.
class TableBuilder {
  using enum TensorRole;

 public:
  explicit TableBuilder(const ModelSpec& spec) : spec_(spec), width_(spec.width) {}

  std::vector<TensorSpec> build() && {
    add(Embedding, {spec_.vocabulary, width_});
    for (const LayerSpec& layer : spec_.layer_specs) {
      ++layer_;
      std::visit(*this, layer.mixer);
      add(spec_.feed_forward_norm, {width_});
      std::visit(*this, layer.feed_forward);
    }
    layer_ = -1;
    add(OutputNorm, {width_});
    if (!spec_.tied) add(Head, {spec_.vocabulary, width_});
    return std::move(table_);
  }

  void operator()(const AttentionSpec& own) {
    const int interleaved =
        spec_.ropes[own.rope].pairing == RopePairing::Adjacent ? own.head_size : 0;
    add(AttentionNorm, {width_});
    if (own.fused) {
      add(QueryKeyValue, {own.q_rows() + 2 * own.kv_width(), width_});
    } else {
      add(Query, {own.q_rows(), width_}, interleaved);
      add(Key, {own.kv_width(), width_}, interleaved);
      add(Value, {own.kv_width(), width_});
    }
    if (own.qk_norm) {
      add(QueryNorm, {own.head_size}, interleaved);
      add(KeyNorm, {own.head_size}, interleaved);
    }
    add(AttentionOutput, {width_, own.q_width()});
  }

  void operator()(const DeltaNetSpec& own) {
    add(AttentionNorm, {width_});
    if (own.inputs == Fusion::Apart) {
      add(QueryKeyValue, {own.qkv_width(), width_});
      add(OutputGate, {own.value_width(), width_});
    } else {
      add(own.inputs == Fusion::Stacked ? DeltaInputs : GroupedDeltaInputs,
          {own.qkv_width() + own.value_width(), width_});
    }
    if (own.gates == Fusion::Apart) {
      add(Beta, {own.heads, width_});
      add(Alpha, {own.heads, width_});
    } else {
      add(own.gates == Fusion::Stacked ? BetaAlpha : GroupedBetaAlpha,
          {int64_t{2} * own.heads, width_});
    }
    add(Convolution, {own.qkv_width(), DeltaNet::kTaps});
    add(DecayRates, {own.heads});
    add(AlphaBias, {own.heads});
    add(DeltaNorm, {own.head_size});
    add(DeltaOutput, {width_, own.value_width()});
  }

  void operator()(const MlpSpec& own) {
    add(Gate, {own.width, width_});
    add(Up, {own.width, width_});
    add(Down, {width_, own.width});
  }

  void operator()(const ExpertsSpec& own) {
    add(Router, {own.count, width_});
    if (own.fused) {
      add(ExpertGatesAndUps, {own.count, int64_t{2} * own.width, width_});
    } else {
      add(ExpertGates, {own.count, own.width, width_});
      add(ExpertUps, {own.count, own.width, width_});
    }
    add(ExpertDowns, {own.count, width_, own.width});
    if (own.shared_width == 0) return;
    add(SharedRouter, {width_});
    add(SharedGate, {own.shared_width, width_});
    add(SharedUp, {own.shared_width, width_});
    add(SharedDown, {width_, own.shared_width});
  }

 private:
  void add(TensorRole role, std::vector<int64_t> shape, int interleaved_head = 0) {
    const std::string prefix = layer_ < 0 ? "" : fmt::format("model.layers.{}.", layer_);
    table_.push_back({role, layer_, tensor_name(role, layer_),
                      prefix + std::string(info_of(role).hf_name), std::move(shape),
                      interleaved_head});
  }

  const ModelSpec& spec_;
  int64_t width_;
  int layer_ = -1;
  std::vector<TensorSpec> table_;
};

}  // namespace

const RoleInfo& info_of(TensorRole role) { return kRoles[static_cast<size_t>(role)]; }

const RoleInfo* role_named(std::string_view tensor) {
  constexpr std::string_view kEnding = ".weight";
  if (!tensor.ends_with(kEnding)) return nullptr;
  tensor.remove_suffix(kEnding.size());
  const std::string_view stem = tensor.substr(tensor.rfind('.') + 1);
  const auto found = std::ranges::find(kRoles, stem, &RoleInfo::name);
  return found != kRoles.end() && found->in_layer() == (stem != tensor) ? &*found : nullptr;
}

int layer_named(std::string_view tensor) {
  constexpr std::string_view kStart = "blk.";
  int layer = -1;
  if (tensor.starts_with(kStart))
    std::from_chars(tensor.data() + kStart.size(), tensor.data() + tensor.size(), layer);
  return layer;
}

std::string tensor_name(TensorRole role, int layer) {
  const RoleInfo& info = info_of(role);
  return info.in_layer() ? fmt::format("blk.{}.{}", layer, info.name) : std::string(info.name);
}

std::string weight_name(TensorRole role, int layer) {
  return tensor_name(role, layer) + (info_of(role).bare ? "" : ".weight");
}

bool is_of_draft_layer(const ModelSpec& spec, std::string_view tensor) {
  for (int layer = spec.layers; layer < spec.layers + spec.draft_layers; ++layer) {
    if (tensor.starts_with(fmt::format("blk.{}.", layer))) return true;
  }
  return false;
}

std::vector<TensorSpec> tensor_table(const ModelSpec& spec) { return TableBuilder(spec).build(); }

}  // namespace packdot
