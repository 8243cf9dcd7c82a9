#include "capi/handles.h"

using namespace packdot;
using namespace packdot::capi;

namespace {

constexpr auto* t = tensor_of;

Norm norm_of(const packdot_tensor& weight, float eps) {
  return {t(weight), or_default(eps, Norm().eps)};
}

Activation activation_of(int32_t activation) {
  require(activation >= PACKDOT_SILU && activation <= PACKDOT_CLAMPED, "unknown activation {}",
          activation);
  return static_cast<Activation>(activation);
}

struct Pools {
  KvPages exact;
  PackedPages packed;
};

Pools pools_of(const packdot_pages* given) {
  const packdot_pages pages = read(given, "op.pages");
  Pools pools = {{t(pages.keys), t(pages.values), pages.kv_heads,
                  or_default(pages.page_tokens, KvPages().page_tokens)},
                 {t(pages.packed_keys), t(pages.packed_values)}};
  if (pools.packed.keys) {
    pools.packed.key_format = parse_page_format(text_of(pages.key_format, "op.pages.key_format"));
    pools.packed.value_format =
        parse_page_format(text_of(pages.value_format, "op.pages.value_format"));
  }
  return pools;
}

IndexFormat format_of(const auto& named) {
  return {parse_fp4_format(or_default(named.format, "nvfp4")),
          parse_scale_layout(or_default(named.layout, "public"))};
}

IndexPages pool_of(const packdot_index& index) {
  return {{t(index.codes), t(index.scales), index.fp8},
          or_default(index.pool_heads, 1),
          t(index.joined)};
}

RaggedPages ragged_of(const auto& op) {
  return {t(op.key_starts), t(op.page_starts), t(op.page_list)};
}

Op op_of(const packdot_linear_op& op) {
  return Linear{.x = t(op.x),
                .weights = deref(op.weights, "op.weights").value,
                .y = t(op.y),
                .norm = norm_of(op.norm, op.eps),
                .bias = t(op.bias),
                .swiglu = op.swiglu,
                .residual = t(op.residual),
                .gate = t(op.gate),
                .activation = activation_of(op.activation)};
}

Op op_of(const packdot_transposed_linear_op& op) {
  return TransposedLinear{t(op.x), deref(op.weights, "op.weights").value, t(op.y)};
}

Route route_of(const packdot_route_op& op) {
  return {.x = t(op.x),
          .weights = t(op.weights),
          .experts = t(op.experts),
          .shares = t(op.shares),
          .norm = norm_of(op.norm, op.eps),
          .bias = t(op.bias),
          .scoring = op.sigmoid ? Scoring::Sigmoid : Scoring::Softmax,
          .choice_bias = t(op.choice_bias),
          .normalize = !op.no_normalize,
          .scale = or_default(op.scale, 1.0F),
          .shared = op.shared,
          .expert_scales = t(op.expert_scales)};
}

Op op_of(const packdot_route_op& op) { return route_of(op); }

Op op_of(const packdot_experts_op& op) {
  Experts experts = {.x = t(op.x),
                     .gate_up = deref(op.gate_up, "op.gate_up").value,
                     .down = deref(op.down, "op.down").value,
                     .experts = t(op.experts),
                     .shares = t(op.shares),
                     .y = t(op.y),
                     .norm = norm_of(op.norm, op.eps),
                     .residual = t(op.residual),
                     .activation = activation_of(op.activation),
                     .gate_up_bias = t(op.gate_up_bias),
                     .down_bias = t(op.down_bias)};
  if (op.route != nullptr) experts.route = route_of(read(op.route, "op.route"));
  return experts;
}

Op op_of(const packdot_delta_net_op& op) {
  return DeltaNet{.qkv = t(op.qkv),
                  .z = t(op.z),
                  .b = t(op.b),
                  .a = t(op.a),
                  .taps = t(op.taps),
                  .rates = t(op.rates),
                  .a_bias = t(op.a_bias),
                  .norm = norm_of(op.norm, op.eps),
                  .head_order = op.tiled ? HeadOrder::Tiled : HeadOrder::Grouped,
                  .y = t(op.y),
                  .query_starts = t(op.query_starts),
                  .states = t(op.states),
                  .sources = t(op.sources),
                  .targets = t(op.targets),
                  .snapshots = t(op.snapshots),
                  .snapshot_tokens = t(op.snapshot_tokens)};
}

Op op_of(const packdot_embed_op& op) {
  return Embed{deref(op.table, "op.table").value, t(op.ids), t(op.y)};
}

Op op_of(const packdot_rms_norm_op& op) {
  return RmsNorm{t(op.x), t(op.y), norm_of(op.weight, op.eps)};
}

Op op_of(const packdot_argmax_op& op) { return Argmax{t(op.x), t(op.indices)}; }

Op op_of(const packdot_sample_op& op) {
  static_assert(sizeof(packdot_sample_settings) == sizeof(SampleSettings) &&
                sizeof(packdot_logit_bias) == sizeof(LogitBias));
  return Sample{t(op.x),     t(op.settings), t(op.tokens),      t(op.biases),
                t(op.masks), t(op.logprobs), t(op.alternatives)};
}

Op op_of(const packdot_rope_op& op) {
  return QkNormRope{.q = t(op.q),
                    .k = t(op.k),
                    .positions = t(op.positions),
                    .frequencies = t(op.frequencies),
                    .magnitude = or_default(op.magnitude, 1.0F),
                    .pairing = op.adjacent ? RopePairing::Adjacent : RopePairing::Halves,
                    .q_norm = norm_of(op.q_norm, op.eps),
                    .k_norm = norm_of(op.k_norm, op.eps)};
}

Op op_of(const packdot_kv_append_op& op) {
  return KvAppend{t(op.k), t(op.v), t(op.slots), pools_of(op.pages).exact};
}

Op op_of(const packdot_kv_compress_op& op) {
  const Pools pools = pools_of(op.pages);
  return KvCompress{pools.exact, pools.packed, t(op.sources), t(op.targets)};
}

Op op_of(const packdot_attention_op& op) {
  const Pools pools = pools_of(op.pages);
  return Attention{.q = t(op.q),
                   .cache = pools.exact,
                   .page_table = t(op.page_table),
                   .query_starts = t(op.query_starts),
                   .lengths = t(op.lengths),
                   .y = t(op.y),
                   .lse = t(op.lse),
                   .scale = op.scale,
                   .causal = op.causal,
                   .packed = pools.packed,
                   .packed_table = t(op.packed_table),
                   .exact_pages = op.exact_pages,
                   .selected = t(op.selected),
                   .list_per_head = op.list_per_head,
                   .block_pages = or_default(op.block_pages, 1),
                   .ragged = ragged_of(op),
                   .query_offsets = t(op.query_offsets),
                   .window = op.window,
                   .sinks = t(op.sinks),
                   .mask = t(op.mask)};
}

Op op_of(const packdot_index_quantize_op& op) {
  const packdot_index y = read(op.y, "op.y");
  const float scale = or_default(y.tensor_scale, 1.0F);
  if (t(op.slots)) return IndexAppend{t(op.x), t(op.slots), pool_of(y), format_of(y), scale};
  return IndexQuantize{t(op.x), pool_of(y).keys, format_of(y), scale};
}

Op op_of(const packdot_reorder_scales_op& op) {
  return ReorderScales{t(op.x), t(op.y), format_of(op)};
}

Op op_of(const packdot_block_scores_op& op) {
  const packdot_index q = read(op.q, "op.q");
  const packdot_index keys = read(op.keys, "op.keys");
  const IndexFormat format = format_of(keys);
  check(q.fp8 || (format.elements == format_of(q).elements && format.layout == format_of(q).layout),
        "block_scores: q and keys must have the same format and layout");
  return BlockScores{.q = pool_of(q).keys,
                     .index = pool_of(keys),
                     .format = format,
                     .query_starts = t(op.query_starts),
                     .ragged = ragged_of(op),
                     .y = t(op.y),
                     .causal = op.causal,
                     .query_offsets = t(op.query_offsets),
                     .valid = t(op.valid)};
}

Op op_of(const packdot_top_blocks_op& op) {
  return TopBlocks{t(op.scores), or_default(op.heads, 1), t(op.valid), op.force_begin, op.force_end,
                   t(op.y)};
}

packdot_status run(packdot_device* handle, const auto* given, const packdot_launch* launch) {
  return guarded([&] {
    const Device& device = deref(handle, "device").value;
    const Op op = op_of(read(given, "op"));
    launch_with(
        launch, [&] { return device.workspace_bytes(op); },
        [&](const Launch& where) { device.run(op, where); });
  });
}

}  // namespace

#define PACKDOT_OP(name)                                                               \
  packdot_status packdot_##name(packdot_device* device, const packdot_##name##_op* op, \
                                const packdot_launch* launch) {                        \
    return run(device, op, launch);                                                    \
  }

PACKDOT_OP(linear)
PACKDOT_OP(transposed_linear)
PACKDOT_OP(route)
PACKDOT_OP(experts)
PACKDOT_OP(delta_net)
PACKDOT_OP(embed)
PACKDOT_OP(rms_norm)
PACKDOT_OP(argmax)
PACKDOT_OP(sample)
PACKDOT_OP(rope)
PACKDOT_OP(kv_append)
PACKDOT_OP(kv_compress)
PACKDOT_OP(attention)
PACKDOT_OP(index_quantize)
PACKDOT_OP(reorder_scales)
PACKDOT_OP(block_scores)
PACKDOT_OP(top_blocks)

packdot_status packdot_page_bytes(const char* format, int32_t tokens, int32_t head_size,
                                  size_t* bytes) {
  return guarded([&] {
    const PageShape shape = {parse_page_format(text_of(format, "format")), tokens, head_size};
    deref(bytes, "bytes") = page_bytes(shape);
  });
}
