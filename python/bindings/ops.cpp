// The ops on callers' arrays. Python has checked their shapes, and made the outputs.
#include <algorithm>
#include <bit>

#include "devices.h"
#include "support.h"

namespace packdot::python {
namespace {

using Array = nb::handle;
using enum DType;

constexpr Form kBytePool = {{U8}, 1, true};

Activations parse_activations(std::string_view name) {
  if (name == "fastest") return Activations::Fastest;
  if (name == "floats") return Activations::Floats;
  if (name == "int8_groups") return Activations::Int8Groups;
  if (name == "int8_rows") return Activations::Int8Rows;
  if (name == "int8_allowed") return Activations::Int8Allowed;
  throw nb::value_error(
      "activations must be 'fastest', 'floats', 'int8_groups', 'int8_rows' or 'int8_allowed'");
}

Activation parse_activation(std::string_view name) {
  if (name == "silu") return Activation::Silu;
  if (name == "gelu_tanh") return Activation::GeluTanh;
  if (name == "clamped") return Activation::Clamped;
  throw nb::value_error("activation must be 'silu', 'gelu_tanh' or 'clamped'");
}

void linear(const Queue& queue, Array x, const Resident& w, Array y, Array bias, Array norm,
            float eps, bool swiglu, Array residual, Array gate, std::string_view activations,
            std::string_view activation) {
  Call call(queue);
  call.run(Linear{.x = call.in("x", x),
                  .weights = w.matrix,
                  .y = call.out("out", y),
                  .norm = {call.in("norm", norm), eps},
                  .bias = call.in("bias", bias),
                  .swiglu = swiglu,
                  .residual = call.in("residual", residual),
                  .gate = call.in("gate", gate),
                  .activations = parse_activations(activations),
                  .activation = parse_activation(activation)});
}

void transposed_linear(const Queue& queue, Array x, const Resident& w, Array y) {
  Call call(queue);
  call.run(TransposedLinear{call.in("x", x), w.matrix, call.out("out", y)});
}

/// The x and y of a product, which Python has checked: the name of their type, their rows, and
/// their addresses. It spares eager PyTorch the cost of DLPack.
using Addresses = std::tuple<std::string_view, int64_t, uintptr_t, uintptr_t>;

std::pair<Tensor, Tensor> tensors_at(const Addresses& addresses, int64_t inputs, int64_t outputs) {
  const auto& [name, rows, x, y] = addresses;
  const DType type = name == name_of(F32) ? F32 : name == name_of(F16) ? F16 : BF16;
  return {{std::bit_cast<void*>(x), type, rows, inputs},
          {std::bit_cast<void*>(y), type, rows, outputs}};
}

void linear_at(const Queue& queue, const Addresses& addresses, const Resident& w, Array bias,
               std::string_view activations) {
  Call call(queue);
  const auto [x, y] = tensors_at(addresses, w.matrix.cols(), w.matrix.rows());
  call.run(Linear{.x = x,
                  .weights = w.matrix,
                  .y = y,
                  .bias = call.in("bias", bias),
                  .activations = parse_activations(activations)});
}

void transposed_linear_at(const Queue& queue, const Addresses& addresses, const Resident& w) {
  const auto [x, y] = tensors_at(addresses, w.matrix.rows(), w.matrix.cols());
  Call(queue).run(TransposedLinear{x, w.matrix, y});
}

Scoring parse_scoring(std::string_view name) {
  if (name == "softmax") return Scoring::Softmax;
  if (name == "sigmoid") return Scoring::Sigmoid;
  throw nb::value_error("scoring must be 'softmax' or 'sigmoid'");
}

void route(const Queue& queue, Array x, Array router, Array chosen, Array shares, Array bias,
           Array norm, float eps, std::string_view scoring, Array choice_bias, bool normalize,
           float scale, bool shared, Array expert_scales) {
  Call call(queue);
  call.run(Route{.x = call.in("x", x),
                 .weights = call.in("router", router, {{F32}, 1, true}),
                 .experts = call.out("chosen", chosen, kIndices),
                 .shares = call.out("shares", shares, {{F32}}),
                 .norm = {call.in("norm", norm), eps},
                 .bias = call.in("bias", bias),
                 .scoring = parse_scoring(scoring),
                 .choice_bias = call.in("choice_bias", choice_bias),
                 .normalize = normalize,
                 .scale = scale,
                 .shared = shared,
                 .expert_scales = call.in("expert_scales", expert_scales, {{F32}})});
}

void experts(const Queue& queue, Array x, const Resident& gate_up, const Resident& down,
             Array chosen, Array shares, Array y, Array norm, float eps, Array residual,
             std::string_view activation, Array gate_up_bias, Array down_bias) {
  Call call(queue);
  call.run(Experts{.x = call.in("x", x),
                   .gate_up = gate_up.matrix,
                   .down = down.matrix,
                   .experts = call.in("chosen", chosen, kIndices),
                   .shares = call.in("shares", shares, {{F32}}),
                   .y = call.out("out", y),
                   .norm = {call.in("norm", norm), eps},
                   .residual = call.in("residual", residual),
                   .activation = parse_activation(activation),
                   .gate_up_bias = call.in("gate_up_bias", gate_up_bias, {{F32}}),
                   .down_bias = call.in("down_bias", down_bias, {{F32}})});
}

std::span<const int32_t> host_indices(const Tensor& indices) {
  return {indices.row<int32_t>(0), static_cast<size_t>(indices.cols)};
}

HeadOrder parse_head_order(std::string_view name) {
  if (name == "grouped") return HeadOrder::Grouped;
  if (name == "tiled") return HeadOrder::Tiled;
  throw nb::value_error("head_order must be 'grouped' or 'tiled'");
}

void delta_net(const Queue& queue, Array qkv, Array z, Array b, Array a, Array y, Array taps,
               Array rates, Array a_bias, Array norm, float eps, std::string_view order,
               Array starts, Array states, Array sources, Array targets, Array snapshots,
               Array snapshot_tokens) {
  Call call(queue);
  const DeltaNet op = {.qkv = call.in("qkv", qkv, kHeads),
                       .z = call.in("z", z, kHeads),
                       .b = call.in("b", b),
                       .a = call.in("a", a),
                       .taps = call.in("taps", taps, {{F32}}),
                       .rates = call.in("rates", rates, {{F32}}),
                       .a_bias = call.in("a_bias", a_bias, {{F32}}),
                       .norm = {call.in("norm", norm), eps},
                       .head_order = parse_head_order(order),
                       .y = call.out("out", y, kHeads),
                       .query_starts = call.in("cu_seqlens", starts, kIndices),
                       .states = call.out("states", states, {{F32}, 3, true}),
                       .sources = call.in("sources", sources, kIndices),
                       .targets = call.in("targets", targets, kIndices),
                       .snapshots = call.in("snapshots", snapshots, kIndices),
                       .snapshot_tokens = call.in("snapshot_tokens", snapshot_tokens, kIndices)};
  if (call.on_host()) {
    const std::span<const int32_t> totals = host_indices(op.query_starts);
    check(totals.front() == 0 && std::ranges::is_sorted(totals) && totals.back() <= op.y.rows,
          "cu_seqlens must rise from 0 to at most the {} tokens", op.y.rows);
    for (const Tensor& slots : {op.sources, op.targets, op.snapshots}) {
      for (const int32_t slot : host_indices(slots))
        check(slot >= -1 && slot < op.states.rows, "slot {} is outside the {} states", slot,
              op.states.rows);
    }
  }
  call.run(op);
}

void embed(const Queue& queue, Array ids, const Resident& table, Array y) {
  Call call(queue);
  const Embed op = {table.matrix, call.in("ids", ids, {{I32}, INT32_MAX}), call.out("out", y)};
  for (const int32_t id : call.on_host() ? host_indices(op.ids) : std::span<const int32_t>()) {
    if (id >= 0 && id < op.table.rows()) continue;
    throw nb::index_error(
        fmt::format("ids has {}, but the table has {} rows", id, op.table.rows()).c_str());
  }
  call.run(op);
}

/// keys, values, KV heads and tokens in a page.
using Pool = std::tuple<Array, Array, int, int>;
/// keys, values, and the format of each.
using PackedPool = std::tuple<Array, Array, std::string_view, std::string_view>;
/// The scales of the keys and the values, and the scale of each whole tensor.
using PoolScales = std::tuple<Array, Array, float, float>;
/// cu_seqlens_q, cu_seqlens_k, cu_page_offsets, kv_indices and qo_offset.
using Batch = std::tuple<Array, Array, Array, Array, Array>;
/// The format and the scale layout.
using IndexNames = std::tuple<std::string_view, std::string_view>;
using Access = Tensor (Arrays::*)(std::string_view, Array, const Form&);

KvPages pages_of(Call& call, Access access, const Pool& pool, Types types) {
  const auto& [keys, values, heads, tokens] = pool;
  const Tensor first = (call.*access)("keys", keys, {types, 1, true});
  return {first, (call.*access)("values", values, {{first.type}, 1, true}), heads, tokens};
}

PackedPages packed_of(Call& call, Access access, const PackedPool& pool) {
  const auto& [keys, values, key_format, value_format] = pool;
  return {(call.*access)("packed_keys", keys, {{U8}}),
          (call.*access)("packed_values", values, {{U8}}), parse_page_format(key_format),
          parse_page_format(value_format)};
}

IndexFormat format_of(const IndexNames& names) {
  return {parse_fp4_format(std::get<0>(names)), parse_scale_layout(std::get<1>(names))};
}

/// Gives contiguous scales, of whatever axes, the shape that the ops take.
Tensor scales_of(Tensor all, const IndexFormat& format, int64_t rows, int64_t heads) {
  const ScalesShape shape = scales_shape(format, rows, heads);
  check(all.rows * all.cols == shape.rows * shape.cols, "{} scales do not suit {} vectors",
        all.rows * all.cols, rows * heads);
  return {all.memory, U8, shape.rows, shape.cols};
}

IndexVectors vectors_of(Call& call, Access access, std::string_view name, Array codes,
                        std::string_view scale_name, Array scales, int column_axes,
                        const IndexFormat& format) {
  IndexVectors vectors = {(call.*access)(name, codes, {{U8}, column_axes, true})};
  vectors.scales = scales_of((call.*access)(scale_name, scales, kBytePool), format,
                             vectors.codes.rows, vectors.heads());
  return vectors;
}

/// Without scales, k has them too.
IndexPages index_of(Call& call, Access access, Array k, Array k_scale, int heads,
                    const IndexFormat& format) {
  if (k_scale.is_none()) return {.heads = heads, .joined = (call.*access)("k", k, {{U8}, 2})};
  return {vectors_of(call, access, "k", k, "k_scale", k_scale, 1, format), heads};
}

/// Fills in the batch of an op. Where that lies on the host, it is checked against `bounds`.
void set_batch(Call& call, const Batch& batch, HostBatch bounds, auto& op) {
  bounds.names = {"cu_seqlens_q", "cu_seqlens_k", "cu_page_offsets", "kv_indices"};
  const auto& [queries, keys, entries, pages, offsets] = batch;
  op.query_starts = call.in(bounds.names[0], queries, kIndices);
  op.ragged = {call.in(bounds.names[1], keys, kIndices),
               call.in(bounds.names[2], entries, kIndices),
               call.in(bounds.names[3], pages, kIndices)};
  op.query_offsets = call.in("qo_offset", offsets, kIndices);
  if (!call.on_host()) return;
  bounds.query_starts = host_indices(op.query_starts);
  bounds.key_starts = host_indices(op.ragged.key_starts);
  bounds.page_starts = host_indices(op.ragged.page_starts);
  bounds.pages = host_indices(op.ragged.pages);
  try {
    check_batch(bounds);
  } catch (const Error& error) {
    throw nb::value_error(error.what());
  }
}

void kv_append(const Queue& queue, Array k, Array v, const Pool& pool, Array slots) {
  Call call(queue);
  call.run(KvAppend{call.in("k", k, kHeads), call.in("v", v, kHeads),
                    call.in("slots", slots, kIndices), pages_of(call, &Arrays::out, pool, {F16})});
}

void kv_compress(const Queue& queue, const Pool& pool, const PackedPool& packed, Array sources,
                 Array targets) {
  Call call(queue);
  call.run(KvCompress{pages_of(call, &Arrays::in, pool, {F16}),
                      packed_of(call, &Arrays::out, packed), call.in("sources", sources, kIndices),
                      call.in("targets", targets, kIndices)});
}

Attention attention_of(Call& call, Array q, const Pool& pool, Types types, Array y, Array lse,
                       float scale, bool causal, int window, Array sinks) {
  return {.q = call.in("q", q, kHeads),
          .cache = pages_of(call, &Arrays::in, pool, types),
          .y = call.out("out", y, kHeads),
          .lse = call.out("lse", lse, {{F32}}),
          .scale = scale,
          .causal = causal,
          .window = window,
          .sinks = call.in("sinks", sinks, {{F32}})};
}

void attention(const Queue& queue, Array q, const Pool& pool, Array page_table, Array starts,
               Array lengths, Array y, Array lse, float scale, bool causal, int window,
               const PackedPool& packed, Array packed_table, int exact_pages, Array sinks,
               Array mask) {
  Call call(queue);
  const Types types = packed_table.is_none() ? Types{F16, BF16} : Types{F16};
  Attention op = attention_of(call, q, pool, types, y, lse, scale, causal, window, sinks);
  op.page_table = call.in("page_table", page_table, kIndices);
  op.query_starts = call.in("cu_seqlens_q", starts, kIndices);
  op.lengths = call.in("lengths", lengths, kIndices);
  op.packed = packed_of(call, &Arrays::in, packed);
  op.packed_table = call.in("packed_table", packed_table, kIndices);
  op.exact_pages = exact_pages;
  op.mask = call.in("mask", mask, kIndices);
  call.run(op);
}

void sparse_attention(const Queue& queue, Array q, const Pool& pool, const PoolScales& scales,
                      Array blocks, bool list_per_head, const Batch& batch, Array y, Array lse,
                      float scale, bool causal, int window, Array sinks) {
  Call call(queue);
  const auto& [key_scales, value_scales, key_factor, value_factor] = scales;
  const Types types = key_scales.is_none() ? Types{F16, BF16, U8} : Types{U8};
  Attention op = attention_of(call, q, pool, types, y, lse, scale, causal, window, sinks);
  KvPages& cache = op.cache;
  cache.key_scales = call.in("key_scales", key_scales, kBytePool);
  cache.value_scales = call.in("value_scales", value_scales, kBytePool);
  cache.key_tensor_scale = key_factor;
  cache.value_tensor_scale = value_factor;
  if (cache.keys.type == U8) cache.coding = cache.key_scales ? KvCoding::Nvfp4 : KvCoding::E4m3;
  check(cache.kv_heads > 0 && cache.page_tokens > 0 && kBlockTokens % cache.page_tokens == 0,
        "keys must have pages that divide a block of {} tokens", kBlockTokens);
  op.selected = call.in("blocks", blocks, {{I32}, 2});
  op.list_per_head = list_per_head;
  op.block_pages = kBlockTokens / cache.page_tokens;
  set_batch(call, batch,
            {.queries = op.q.rows,
             .pool_pages = cache.pages(),
             .most_queries = INT32_MAX,
             .most_keys = INT32_MAX,
             .page_tokens = cache.page_tokens},
            op);
  call.run(op);
}

void index_quantize(const Queue& queue, Array x, Array codes, Array scales, const IndexNames& names,
                    float tensor_scale) {
  Call call(queue);
  const IndexFormat format = format_of(names);
  call.run(
      IndexQuantize{call.in("x", x, kHeads),
                    vectors_of(call, &Arrays::out, "codes", codes, "scales", scales, 2, format),
                    format, tensor_scale});
}

void index_append(const Queue& queue, Array x, Array k, Array k_scale, int heads, Array slots,
                  const IndexNames& names, float tensor_scale) {
  Call call(queue);
  const IndexFormat format = format_of(names);
  call.run(IndexAppend{call.in("x", x, kHeads), call.in("slots", slots, kIndices),
                       index_of(call, &Arrays::out, k, k_scale, heads, format), format,
                       tensor_scale});
}

void reorder_scales(const Queue& queue, Array x, Array y, int64_t rows, int64_t heads,
                    std::string_view elements) {
  Call call(queue);
  const IndexFormat from = {parse_fp4_format(elements), ScaleLayout::Public};
  const IndexFormat to = {from.elements, ScaleLayout::Preordered};
  call.run(ReorderScales{scales_of(call.in("scales", x, kBytePool), from, rows, heads),
                         scales_of(call.out("out", y, kBytePool), to, rows, heads), to});
}

void block_scores(const Queue& queue, Array q, Array k, Array q_scale, Array k_scale, int key_heads,
                  const Batch& batch, int64_t most_queries, int64_t most_keys,
                  const IndexNames& names, bool causal, Array y, Array valid) {
  Call call(queue);
  check(key_heads > 0, "k has no heads");
  const IndexFormat format = format_of(names);
  BlockScores op = {.q = q_scale.is_none()
                             ? IndexVectors{.codes = call.in("q", q, {{U8}, 2, true}), .fp8 = true}
                             : vectors_of(call, &Arrays::in, "q", q, "q_scale", q_scale, 2, format),
                    .index = index_of(call, &Arrays::in, k, k_scale, key_heads, format),
                    .format = format,
                    .y = call.out("out", y, {{F32}}),
                    .causal = causal,
                    .valid = call.out("valid", valid, kIndices)};
  set_batch(call, batch,
            {.queries = op.q.codes.rows,
             .pool_pages = op.index.pages(),
             .most_queries = most_queries,
             .most_keys = most_keys},
            op);
  call.run(op);
}

void top_blocks(const Queue& queue, Array scores, int heads, Array valid, int force_begin,
                int force_end, Array y) {
  Call call(queue);
  call.run(TopBlocks{call.in("scores", scores, {{F32}}), heads,
                     call.in("num_valid", valid, kIndices), force_begin, force_end,
                     call.out("out", y, {{I32}, 2})});
}

/// Binds a function any of whose arguments may be None.
template <class... Args>
void def_op(nb::module_& module, const char* name, void (*op)(Args...)) {
  module.def(name, op, (static_cast<void>(sizeof(Args)), nb::arg().none())...);
}

}  // namespace

void bind_ops(nb::module_& module) {
  def_op(module, "linear", linear);
  def_op(module, "transposed_linear", transposed_linear);
  def_op(module, "linear_at", linear_at);
  def_op(module, "transposed_linear_at", transposed_linear_at);
  def_op(module, "route", route);
  def_op(module, "experts", experts);
  def_op(module, "delta_net", delta_net);
  def_op(module, "embed", embed);
  def_op(module, "kv_append", kv_append);
  def_op(module, "kv_compress", kv_compress);
  def_op(module, "attention", attention);
  def_op(module, "sparse_attention", sparse_attention);
  def_op(module, "index_quantize", index_quantize);
  def_op(module, "index_append", index_append);
  def_op(module, "reorder_scales", reorder_scales);
  def_op(module, "block_scores", block_scores);
  def_op(module, "top_blocks", top_blocks);
  module.def("page_bytes", [](std::string_view format, int tokens, int head_size) {
    return page_bytes({parse_page_format(format), tokens, head_size});
  });
}

}  // namespace packdot::python
