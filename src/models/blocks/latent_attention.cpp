#include "models/blocks/latent_attention.h"

#include "models/cache_scale.h"

namespace packdot {

LatentAttentionBlock::LatentAttentionBlock(WeightLoader& loader, int layer,
                                           const AttentionSpec& spec, const LatentSpec& latent)
    : layer_(layer), spec_(spec), latent_(latent) {
  using enum TensorRole;
  StoredProjection down =
      loader.read(layer, {QueryDown, LatentDown}, loader.input_norm(AttentionNorm, layer));
  down.reorder({{0, latent.query_rank + latent.rank}});
  rotated_scale_ = cache_scale(down.sampled_sizes(down.parts.size() - 1));
  down.scale(down.parts.size() - 1, rotated_scale_);
  down_ = loader.upload(std::move(down));
  query_up_ =
      loader.upload(loader.read_plain(layer, {QueryUp}, loader.floats(QueryLatentNorm, layer)));
  query_up_.eps = latent.norm_eps;

  std::vector<float> norm = loader.floats(LatentNorm, layer);
  const float scale = cache_scale(norm);
  for (float& weight : norm) weight *= scale;
  latent_norm_ = loader.upload(norm);
  const auto upload_heads = [&](TensorRole role) {
    StoredProjection heads = loader.read_plain(layer, {role});
    heads.scale(0, 1 / scale);
    return loader.upload(std::move(heads), spec.heads).weights;
  };
  key_up_ = upload_heads(KeyUp);
  value_up_ = upload_heads(ValueUp);
  output_ = loader.upload(loader.read(layer, {AttentionOutput}));

  // The pairs are neighbours, and those of the latent turn by 0.
  std::vector<float> frequencies = rope_table(loader.spec().ropes[spec.rope].settings).frequencies;
  frequencies.insert(frequencies.begin(), latent.rank / 2, 0.0F);
  frequencies_ = loader.upload_once(frequencies);
}

Tensor LatentAttentionBlock::absorbed_queries(ProgramBuilder& builder, const Tensor& narrow) const {
  const int64_t rows = narrow.rows * spec_.heads, rotated = spec_.head_size - latent_.rank;
  const Tensor absorbed = builder.temporary(narrow.rows, spec_.q_width());
  const ProgramBuilder::Scope scope(builder);
  const Tensor q = builder.temporary(narrow.rows, query_up_.rows());
  query_up_.add(builder, narrow, q);
  const Tensor from = reshaped(q, rows), to = reshaped(absorbed, rows);
  builder.add(
      HeadLinear{from.slice_cols(0, latent_.plain_size), key_up_, to.slice_cols(0, latent_.rank)});
  builder.add(WeightedSum{from.slice_cols(latent_.plain_size, rotated),
                          to.slice_cols(latent_.rank, rotated), 1 / rotated_scale_});
  return absorbed;
}

Tensor LatentAttentionBlock::mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x,
                                 bool wanted) const {
  const Tensor y =
      wanted ? builder.temporary(x.rows, output_.weights.cols(), output_.input_type()) : Tensor();
  const ProgramBuilder::Scope scope(builder);
  const Tensor narrow = builder.temporary(x.rows, down_.rows());
  down_.add(builder, x, narrow);
  const Tensor key = narrow.slice_cols(latent_.query_rank, spec_.head_size);
  const Tensor latent = key.slice_cols(0, latent_.rank);
  builder.add(RmsNorm{latent, latent, {latent_norm_, latent_.norm_eps}});
  const Tensor q = absorbed_queries(builder, narrow.slice_cols(0, latent_.query_rank));
  const Tensor mixed =
      wanted ? builder.temporary(x.rows, q.cols, value_up_.preferred_input()) : Tensor();
  pass.attend(
      builder,
      {.layer = layer_,
       .spec = spec_,
       .rope = {.q = q, .k = key, .frequencies = frequencies_, .pairing = RopePairing::Adjacent},
       .v = key,
       .y = mixed});
  if (!wanted) return y;
  const int64_t rows = x.rows * spec_.heads;
  builder.add(
      HeadLinear{reshaped(mixed, rows).slice_cols(0, latent_.rank), value_up_, reshaped(y, rows)});
  return y;
}

}  // namespace packdot
