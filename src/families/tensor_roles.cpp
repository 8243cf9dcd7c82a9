// The names that each role has in GGUF and in transformers.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "families/tensor_table.h"

namespace packdot {
namespace {

// clang-format off
constexpr auto kRoles = [] { using enum TensorRole; return std::to_array<RoleInfo>({
    {Embedding,               "token_embd",            "model.embed_tokens",          2},
    {LayerEmbeddings,         "per_layer_token_embd",  "model.embed_tokens_per_layer", 2},
    {LayerProjection,         "per_layer_model_proj",  "model.per_layer_model_projection", 2},
    {LayerProjectionNorm,     "per_layer_proj_norm",   "model.per_layer_projection_norm", 1},
    {OutputStreamNorm,        "output_hc_norm",        "model.hyper_connection_mixer.hc_norm", 1},
    {OutputStreamDown, "output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down", 2},
    {OutputStreamUp, "output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up", 2},
    {OutputNorm,              "output_norm",           "model.norm",                  1},
    {Head,                    "output",                "lm_head",                     2},
    {MtpEmbeddingNorm,        "nextn.enorm",           "pre_fc_norm_embedding",       1},
    {MtpHiddenNorm,           "nextn.hnorm",           "pre_fc_norm_hidden",          1},
    {MtpProjection,           "nextn.eh_proj",         "fc",                          2},
    {MtpOutputNorm,           "nextn.shared_head_norm", "norm",                       1},
    {NgramKey,                "ple_key",               "ple.key_proj",                2},
    {NgramValue,              "ple_value",             "ple.value_proj",              2},
    {NgramKeyNorm,            "ple_norm_key",          "ple.norm_key",                1},
    {NgramQueryNorm,          "ple_norm_query",        "ple.norm_query",              1},
    {NgramConvolutionNorm,    "ple_norm_conv",         "ple.norm_conv",               1},
    {NgramConvolution,        "ple_conv1d",            "ple.conv1d",                  2},
    {MixerStreamNorm,         "hc_attn_norm",          "attn_hyper_connection.hc_norm", 1},
    {MixerStreamDown, "hc_attn_down", "attn_hyper_connection.input_mix_weight_down", 2},
    {MixerStreamInject, "hc_attn_inject", "attn_hyper_connection.block_inject_weight", 2},
    {MixerStreamDownAndInject, "hc_attn_down_inject",   "",                            2},
    {MixerStreamUp, "hc_attn_up", "attn_hyper_connection.input_mix_weight_up", 2},
    {AttentionNorm,           "attn_norm",             "input_layernorm",             1},
    {Query,                   "attn_q",                "self_attn.q_proj",            2},
    {Key,                     "attn_k",                "self_attn.k_proj",            2},
    {Value,                   "attn_v",                "self_attn.v_proj",            2},
    {QueryKeyValue,           "attn_qkv",              "linear_attn.in_proj_qkv",     2},
    {QueryNorm,               "attn_q_norm",           "self_attn.q_norm",            1},
    {KeyNorm,                 "attn_k_norm",           "self_attn.k_norm",            1},
    {AttentionOutput,         "attn_output",           "self_attn.o_proj",            2},
    {Sinks,                   "attn_sinks",            "self_attn.sinks",             1},
    {QueryDown,               "attn_q_a",              "self_attn.q_a_proj",          2},
    {QueryLatentNorm,         "attn_q_a_norm",         "self_attn.q_a_layernorm",     1},
    {QueryUp,                 "attn_q_b",              "self_attn.q_b_proj",          2},
    {LatentDown,              "attn_kv_a_mqa",         "self_attn.kv_a_proj_with_mqa", 2},
    {LatentNorm,              "attn_kv_a_norm",        "self_attn.kv_a_layernorm",    1},
    {KeyUp,                   "attn_k_b",              "self_attn.kv_b_proj",         3},
    {ValueUp,                 "attn_v_b",              "self_attn.kv_b_proj",         3},
    {IndexQuery,              "indexer.q_proj",        "self_attn.indexer.q_proj",    2},
    {IndexKey,                "indexer.k_proj",        "self_attn.indexer.k_proj",    2},
    {IndexQueryNorm,          "indexer.q_norm",        "self_attn.indexer.q_norm",    1},
    {IndexKeyNorm,            "indexer.k_norm",        "self_attn.indexer.k_norm",    1},
    {OutputGate,              "attn_gate",             "linear_attn.in_proj_z",       2},
    {DeltaInputs,             "attn_qkv_gate",         "",                            2},
    {GroupedDeltaInputs,      "ssm_in",                "linear_attn.in_proj_qkvz",    2},
    {Beta,                    "ssm_beta",              "linear_attn.in_proj_b",       2},
    {Alpha,                   "ssm_alpha",             "linear_attn.in_proj_a",       2},
    {BetaAlpha,               "ssm_beta_alpha",        "",                            2},
    {GroupedBetaAlpha,        "ssm_ba",                "linear_attn.in_proj_ba",      2},
    {Convolution,             "ssm_conv1d",            "linear_attn.conv1d",          2},
    {DecayRates,              "ssm_a",                 "linear_attn.A_log",           1, true},
    {AlphaBias,               "ssm_dt.bias",           "linear_attn.dt_bias",         1, true},
    {DeltaNorm,               "ssm_norm",              "linear_attn.norm",            1},
    {DeltaOutput,             "ssm_out",               "linear_attn.out_proj",        2},
    {FeedForwardNorm,         "ffn_norm",              "post_attention_layernorm",    1},
    {PostAttentionNorm,       "post_attention_norm",   "post_attention_layernorm",    1},
    {PostFeedForwardNorm,     "post_ffw_norm",         "post_feedforward_layernorm",  1},
    {FeedForwardStreamNorm,   "hc_ffn_norm",           "mlp_hyper_connection.hc_norm", 1},
    {FeedForwardStreamDown, "hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down", 2},
    {FeedForwardStreamInject, "hc_ffn_inject", "mlp_hyper_connection.block_inject_weight", 2},
    {FeedForwardStreamDownAndInject, "hc_ffn_down_inject",    "",                            2},
    {FeedForwardStreamUp, "hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up", 2},
    {LayerInputGate,          "inp_gate",              "per_layer_input_gate",        2},
    {LayerInputOutput,        "proj",                  "per_layer_projection",        2},
    {LayerInputNorm,          "post_norm",             "post_per_layer_input_norm",   1},
    {LayerScale,              "layer_output_scale",    "layer_scalar",                1},
    {Gate,                    "ffn_gate",              "mlp.gate_proj",               2},
    {Up,                      "ffn_up",                "mlp.up_proj",                 2},
    {Down,                    "ffn_down",              "mlp.down_proj",               2},
    {Router,                  "ffn_gate_inp",          "mlp.gate",                    2},
    {RouterNorm,              "ffn_gate_inp.scale",    "router.scale",                1, true},
    {ChoiceBias,              "exp_probs_b.bias",      "mlp.gate.e_score_correction_bias", 1, true},
    {ExpertScales,            "ffn_down_exps.scale",   "router.per_expert_scale",     1, true},
    {ExpertsNorm,             "pre_ffw_norm_2",        "pre_feedforward_layernorm_2", 1},
    {PostMlpNorm,             "post_ffw_norm_1",       "post_feedforward_layernorm_1", 1},
    {PostExpertsNorm,         "post_ffw_norm_2",       "post_feedforward_layernorm_2", 1},
    {ExpertGates,             "ffn_gate_exps",         "mlp.experts.gate_proj",       3},
    {ExpertUps,               "ffn_up_exps",           "mlp.experts.up_proj",         3},
    {ExpertGatesAndUps,       "ffn_gate_up_exps",      "mlp.experts.gate_up_proj",    3},
    {ExpertDowns,             "ffn_down_exps",         "mlp.experts.down_proj",       3},
    {SharedRouter,            "ffn_gate_inp_shexp",    "mlp.shared_expert_gate",      1},
    {SharedGate,              "ffn_gate_shexp",        "mlp.shared_expert.gate_proj", 2},
    {SharedUp,                "ffn_up_shexp",          "mlp.shared_expert.up_proj",   2},
    {SharedDown,              "ffn_down_shexp",        "mlp.shared_expert.down_proj", 2},
}); }();
// clang-format on
static_assert(std::ranges::is_sorted(kRoles, {}, &RoleInfo::role) &&
              kRoles.size() == static_cast<size_t>(kRoles.back().role) + 1);

}  // namespace

const RoleInfo& info_of(TensorRole role) { return kRoles[static_cast<size_t>(role)]; }

const RoleInfo* role_named(std::string_view tensor) {
  constexpr std::string_view kEnding = ".weight";
  if (!tensor.ends_with(kEnding)) return nullptr;
  tensor.remove_suffix(kEnding.size());
  const std::string_view stem =
      tensor.starts_with("blk.") ? tensor.substr(tensor.find('.', 4) + 1) : tensor;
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

}  // namespace packdot
