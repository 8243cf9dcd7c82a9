#include "models/blocks/attention.h"

#include <utility>

#include "formats/quantizers.h"
#include "models/cache_scale.h"

namespace packdot {
namespace {

/// Reading all rows would slow every load. An outlier among the others is an error in a run.
std::vector<float> sampled_sizes(StoredProjection& projection, size_t part) {
  constexpr int kSamples = 16;
  std::vector<float> sizes =
      output_sizes(projection.parts[part], kSamples, projection.norm_of(part), 1);
  sizes.push_back(largest_magnitude(projection.bias_of(part)));
  return sizes;
}

/// Without norms on q and k, q must have no gates. Returns the factor of the values.
float fit_to_cache(StoredProjection& qkv, std::vector<float>& q_norm, std::vector<float>& k_norm) {
  enum : uint8_t { kQ, kK, kV };
  const float keys = cache_scale(k_norm.empty() ? sampled_sizes(qkv, kK) : k_norm);
  for (float& weight : k_norm) weight *= keys;
  for (float& weight : q_norm) weight /= keys;
  if (k_norm.empty()) {
    qkv.scale(kK, keys);
    qkv.scale(kQ, 1 / keys);
  }
  const float values = cache_scale(sampled_sizes(qkv, kV));
  qkv.scale(kV, values);
  return values;
}

StoredProjection read_qkv(const WeightLoader& loader, int layer, const AttentionSpec& spec) {
  using enum TensorRole;
  std::vector<float> norm = loader.floats(AttentionNorm, layer);
  if (!spec.fused) return loader.read(layer, {Query, Key, Value}, std::move(norm));
  StoredProjection fused = loader.read(layer, {QueryKeyValue}, std::move(norm));
  fused.reorder({{0, spec.q_rows()}, {spec.q_rows(), spec.kv_width()}});
  return fused;
}

/// The kernels turn whole heads, so a partial RoPE has its pairs moved half a head apart, and
/// those between them turn by 0. q and k are reordered alike, which changes no score.
RowRuns spread_pairs(int64_t heads, int64_t size, int64_t rotated) {
  const int64_t pairs = rotated / 2;
  const int64_t still = (size - rotated) / 2;
  RowRuns runs;
  for (int64_t first = 0; first < heads * size; first += size) {
    runs.insert(runs.end(), {{first, pairs},
                             {first + rotated, still},
                             {first + pairs, pairs},
                             {first + rotated + still, still}});
  }
  return runs;
}

/// Leaves q, k, any gates, and v, which is the likeliest to have a format of its own.
void put_gates_after_keys(StoredProjection& qkv, const AttentionSpec& spec) {
  RowRuns runs = parts_together(0, spec.heads, {spec.head_size, spec.head_size});
  runs.insert(runs.begin() + spec.heads, {spec.q_rows(), spec.kv_width()});
  qkv.reorder(runs);
}

}  // namespace

LoadedRope::LoadedRope(WeightLoader& loader, const RopeSpec& spec)
    : rotated(spec.settings.head_size), pairing(spec.pairing) {
  RopeTable table = rope_table(spec.settings);
  table.frequencies.resize(loader.spec().head_size / 2);
  frequencies = loader.upload(table.frequencies);
  magnitude = table.magnitude;
}

AttentionBlock::AttentionBlock(WeightLoader& loader, int layer, const AttentionSpec& spec,
                               LoadedRope rope)
    : layer_(layer), spec_(spec), rope_(std::move(rope)) {
  using enum TensorRole;
  const auto head_norm = [&](TensorRole role) {
    return spec.qk_norm ? loader.floats(role, layer) : std::vector<float>();
  };
  StoredProjection qkv = read_qkv(loader, layer, spec);
  std::vector<float> q_norm = head_norm(QueryNorm);
  std::vector<float> k_norm = head_norm(KeyNorm);
  StoredProjection output = loader.read(layer, {AttentionOutput});
  const float values = fit_to_cache(qkv, q_norm, k_norm);
  output.parts[0].multiplier /= values;
  output_gain_ = loader.spec().residual_scale / values;
  output.scale(0, loader.spec().residual_scale);
  if (spec.gated) put_gates_after_keys(qkv, spec);
  if (rope_.rotated < spec.head_size) {
    // Only the channels that turn take the magnitude.
    const float magnitude = std::exchange(rope_.magnitude, 1.0F);
    const bool halves = rope_.pairing == RopePairing::Halves;
    for (std::vector<float>* norm : {&q_norm, &k_norm}) {
      for (int j = 0; j < rope_.rotated; ++j) (*norm)[j] *= magnitude;
      if (halves) *norm = reordered(*norm, spread_pairs(1, spec.head_size, rope_.rotated));
    }
    if (halves)
      qkv.reorder(spread_pairs(spec.heads + spec.kv_heads, spec.head_size, rope_.rotated));
  }
  qkv_ = loader.upload(std::move(qkv));
  q_norm_ = loader.upload(q_norm);
  k_norm_ = loader.upload(k_norm);
  output_ = loader.upload(std::move(output));
}

Tensor AttentionBlock::mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x,
                           bool wanted) const {
  const int64_t queries = spec_.q_width();
  const int64_t keys = spec_.kv_width();
  const Tensor y = wanted ? builder.temporary(x.rows, queries, output_.input_type()) : Tensor();
  const ProgramBuilder::Scope scope(builder);
  const Tensor qkv = builder.temporary(x.rows, spec_.q_rows() + 2 * keys);
  const Tensor ungated = wanted && spec_.gated ? builder.temporary(x.rows, queries) : y;
  qkv_.add(builder, x, qkv);
  pass.attend(builder, {.layer = layer_,
                        .spec = spec_,
                        .rope = {.q = qkv.slice_cols(0, queries),
                                 .k = qkv.slice_cols(queries, keys),
                                 .frequencies = rope_.frequencies,
                                 .magnitude = rope_.magnitude,
                                 .pairing = rope_.pairing,
                                 .q_norm = {q_norm_, qkv_.eps},
                                 .k_norm = {k_norm_, qkv_.eps}},
                        .v = qkv.slice_cols(spec_.q_rows() + keys, keys),
                        .y = ungated});
  if (wanted && spec_.gated)
    builder.add(SigmoidGate{ungated, qkv.slice_cols(queries + keys, queries), y});
  return y;
}

}  // namespace packdot
