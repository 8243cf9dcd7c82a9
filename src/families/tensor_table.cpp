#include "families/tensor_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace packdot {
namespace {

// clang-format off
constexpr auto kRoles = std::to_array<RoleInfo>({
    {TensorRole::Embedding,         "token_embd",       "model.embed_tokens",       2},
    {TensorRole::OutputNorm,        "output_norm",      "model.norm",               1},
    {TensorRole::Head,              "output",           "lm_head",                  2},
    {TensorRole::AttentionNorm,     "attn_norm",        "input_layernorm",          1},
    {TensorRole::Query,             "attn_q",           "self_attn.q_proj",         2},
    {TensorRole::Key,               "attn_k",           "self_attn.k_proj",         2},
    {TensorRole::Value,             "attn_v",           "self_attn.v_proj",         2},
    {TensorRole::QueryNorm,         "attn_q_norm",      "self_attn.q_norm",         1},
    {TensorRole::KeyNorm,           "attn_k_norm",      "self_attn.k_norm",         1},
    {TensorRole::AttentionOutput,   "attn_output",      "self_attn.o_proj",         2},
    {TensorRole::FeedForwardNorm,   "ffn_norm",         "post_attention_layernorm", 1},
    {TensorRole::Gate,              "ffn_gate",         "mlp.gate_proj",            2},
    {TensorRole::Up,                "ffn_up",           "mlp.up_proj",              2},
    {TensorRole::Down,              "ffn_down",         "mlp.down_proj",            2},
    {TensorRole::Router,            "ffn_gate_inp",     "mlp.gate",                 2},
    {TensorRole::ExpertGates,       "ffn_gate_exps",    "mlp.experts.gate_proj",    3},
    {TensorRole::ExpertUps,         "ffn_up_exps",      "mlp.experts.up_proj",      3},
    {TensorRole::ExpertGatesAndUps, "ffn_gate_up_exps", "mlp.experts.gate_up_proj", 3},
    {TensorRole::ExpertDowns,       "ffn_down_exps",    "mlp.experts.down_proj",    3},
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
      add(FeedForwardNorm, {width_});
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
    add(Query, {own.q_width(), width_}, interleaved);
    add(Key, {own.kv_width(), width_}, interleaved);
    add(Value, {own.kv_width(), width_});
    if (own.qk_norm) {
      add(QueryNorm, {own.head_size}, interleaved);
      add(KeyNorm, {own.head_size}, interleaved);
    }
    add(AttentionOutput, {width_, own.q_width()});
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

std::string tensor_name(TensorRole role, int layer) {
  const RoleInfo& info = info_of(role);
  return info.in_layer() ? fmt::format("blk.{}.{}", layer, info.name) : std::string(info.name);
}

std::vector<TensorSpec> tensor_table(const ModelSpec& spec) { return TableBuilder(spec).build(); }

}  // namespace packdot
