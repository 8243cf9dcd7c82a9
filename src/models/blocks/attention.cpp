#include "models/blocks/attention.h"

#include "formats/quantizers.h"
#include "models/cache_scale.h"

namespace packdot {
namespace {

/// Reading all rows would slow every load. An outlier among the others is an error in a run.
std::vector<float> sampled_sizes(StoredProjection& projection, size_t part) {
  constexpr int kSamples = 16;
  std::vector<float> sizes = output_sizes(projection.parts[part], kSamples, projection.norm, 1);
  sizes.push_back(largest_magnitude(projection.bias_of(part)));
  return sizes;
}

void fit_to_cache(StoredProjection& qkv, std::vector<float>& q_norm, std::vector<float>& k_norm,
                  StoredProjection& output) {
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
  output.parts[0].multiplier /= values;
}

}  // namespace

AttentionBlock::AttentionBlock(WeightLoader& loader, int layer, const AttentionSpec& spec,
                               LoadedRope rope)
    : layer_(layer), spec_(spec), rope_(std::move(rope)) {
  using enum TensorRole;
  const auto head_norm = [&](TensorRole role) {
    return spec.qk_norm ? loader.floats(role, layer) : std::vector<float>();
  };
  StoredProjection qkv =
      loader.read(layer, {Query, Key, Value}, loader.floats(AttentionNorm, layer));
  std::vector<float> q_norm = head_norm(QueryNorm);
  std::vector<float> k_norm = head_norm(KeyNorm);
  StoredProjection output = loader.read(layer, {AttentionOutput});
  fit_to_cache(qkv, q_norm, k_norm, output);
  output.scale(0, loader.spec().residual_scale);
  qkv_ = loader.upload(std::move(qkv));
  q_norm_ = loader.upload(q_norm);
  k_norm_ = loader.upload(k_norm);
  output_ = loader.upload(std::move(output));
}

Tensor AttentionBlock::mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x,
                           bool wanted) const {
  const int64_t queries = spec_.q_width();
  const int64_t keys = spec_.kv_width();
  const Tensor y =
      wanted ? builder.temporary(x.rows, queries, output_.weights.preferred_input()) : Tensor();
  const ProgramBuilder::Scope scope(builder);
  const Tensor qkv = builder.temporary(x.rows, queries + 2 * keys);
  builder.add(qkv_(x, qkv));
  pass.attend(builder, {.layer = layer_,
                        .spec = spec_,
                        .rope = {.q = qkv.slice_cols(0, queries),
                                 .k = qkv.slice_cols(queries, keys),
                                 .frequencies = rope_.frequencies,
                                 .magnitude = rope_.magnitude,
                                 .pairing = rope_.pairing,
                                 .q_norm = {q_norm_, qkv_.eps},
                                 .k_norm = {k_norm_, qkv_.eps}},
                        .v = qkv.slice_cols(queries + keys, keys),
                        .y = y});
  return y;
}

}  // namespace packdot
