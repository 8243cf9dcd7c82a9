#include "models/blocks/attention.h"

#include "models/cache_scale.h"

namespace packdot {
namespace {

enum : uint8_t { kQ, kK, kV };

StoredProjection read_qkv(const WeightLoader& loader, int layer, const AttentionSpec& spec) {
  std::vector<float> norm = loader.input_norm(TensorRole::AttentionNorm, layer);
  if (spec.cache_of >= 0) return loader.read(layer, {TensorRole::Query}, std::move(norm));
  if (spec.values_from_keys)
    return loader.read(layer, {TensorRole::Query, TensorRole::Key}, std::move(norm));
  if (!spec.fused)
    return loader.read(layer, {TensorRole::Query, TensorRole::Key, TensorRole::Value},
                       std::move(norm));
  StoredProjection fused = loader.read(layer, {TensorRole::QueryKeyValue}, std::move(norm));
  fused.reorder({{0, spec.q_rows()}, {spec.q_rows(), spec.kv_width()}});
  return fused;
}

/// Returns the norms of q and k, if there are any. Without them, q must have no gates.
HeadRope::Norms fit_keys_to_cache(const WeightLoader& loader, int layer, const AttentionSpec& spec,
                                  StoredProjection& qkv) {
  if (!spec.qk_norm) {
    const float scale = cache_scale(qkv.sampled_sizes(kK));
    qkv.scale(kK, scale);
    qkv.scale(kQ, 1 / scale);
    return {};
  }
  HeadRope::Norms norms = {
      loader.floats(TensorRole::QueryNorm, layer),
      loader.floats(TensorRole::KeyNorm, spec.cache_of >= 0 ? spec.cache_of : layer)};
  const float scale = cache_scale(norms.k);
  for (float& weight : norms.k) weight *= scale;
  for (float& weight : norms.q) weight /= scale;
  return norms;
}

/// Leaves q, k, any gates, and v, which is the likeliest to have a format of its own.
void put_gates_after_keys(StoredProjection& qkv, const AttentionSpec& spec) {
  RowRuns runs = parts_together(0, spec.heads, {spec.head_size, spec.head_size});
  runs.insert(runs.begin() + spec.heads, {spec.q_rows(), spec.kv_width()});
  qkv.reorder(runs);
}

}  // namespace

AttentionBlock::AttentionBlock(WeightLoader& loader, int layer, const AttentionSpec& spec)
    : layer_(layer), spec_(spec) {
  StoredProjection qkv = read_qkv(loader, layer, spec);
  HeadRope::Norms norms = fit_keys_to_cache(loader, layer, spec, qkv);
  StoredProjection output = loader.read(layer, {TensorRole::AttentionOutput});
  float values = 1;
  if (!spec.value_norm) {
    values = cache_scale(qkv.sampled_sizes(kV));
    qkv.scale(kV, values);
  } else if (spec.cache_of < 0) {
    value_norm_ = loader.upload_once(std::vector(spec.head_size, 1.0F));
  }
  output.scale_weights(0, 1 / values);
  output_gain_ = loader.spec().residual_scale / values;
  output.scale(0, loader.spec().residual_scale);

  if (spec.gated) put_gates_after_keys(qkv, spec);
  const RopeSpec& rope = loader.spec().ropes[spec.rope];
  rope_ = HeadRope(loader, rope, spec.head_size, spec.heads + spec.kv_heads, qkv, std::move(norms));
  qkv_ = loader.upload(std::move(qkv));
  output_ = loader.upload(std::move(output));
  if (spec.sinks) sinks_ = loader.upload(loader.floats(TensorRole::Sinks, layer));
  if (spec.index.heads > 0) index_.emplace(loader, layer, spec.index, rope);
}

Tensor AttentionBlock::mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x,
                           bool wanted) const {
  const int64_t queries = spec_.q_width();
  const int64_t keys = spec_.cache_of >= 0 ? 0 : spec_.kv_width();
  const Tensor y = wanted ? builder.temporary(x.rows, queries, output_.input_type()) : Tensor();
  const ProgramBuilder::Scope scope(builder);
  const Tensor qkv = builder.temporary(x.rows, spec_.q_rows() + 2 * keys);
  const Tensor ungated = wanted && spec_.gated ? builder.temporary(x.rows, queries) : y;
  const auto heads_at = [&](int64_t first) {
    return keys > 0 ? qkv.slice_cols(first, keys) : Tensor();
  };
  AttentionCall call = {.layer = layer_,
                        .spec = spec_,
                        .rope = rope_.op(qkv.slice_cols(0, queries), heads_at(queries)),
                        .v = heads_at(spec_.q_rows() + keys),
                        .y = ungated,
                        .value_norm = {value_norm_, qkv_.eps},
                        .sinks = sinks_};
  qkv_.add(builder, x, qkv.slice_cols(0, qkv_.rows()));
  if (spec_.values_from_keys && keys > 0)
    builder.add(RmsNorm{call.rope.k, call.v, std::exchange(call.value_norm, {})});
  if (index_ && pass.needs_index(layer_)) call.index = index_->project(builder, x);
  pass.attend(builder, call);
  if (wanted && spec_.gated)
    builder.add(SigmoidGate{ungated, qkv.slice_cols(queries + keys, queries), y});
  return y;
}

}  // namespace packdot
