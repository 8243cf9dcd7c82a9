#include "models/blocks/connection.h"

namespace packdot {

Connection::Connection(WeightLoader& loader, int layer, StreamReader reader)
    : streams_(loader.spec().streams.count), eps_(loader.spec().norm_eps) {
  using enum TensorRole;
  const ModelSpec& spec = loader.spec();
  if (streams_ > 1) load_streams(loader, layer, stream_roles(reader));
  if (!spec.post_norms || reader == StreamReader::Head) return;
  post_norm_ = loader.upload_norm(
      reader == StreamReader::Mixer ? PostAttentionNorm : PostFeedForwardNorm, layer);
  if (reader == StreamReader::Mixer) return;
  if (spec.layer_scales && spec.layer_input_width == 0)
    scale_ = loader.floats(LayerScale, layer).front();
  const auto* experts = std::get_if<ExpertsSpec>(&spec.layer_specs[layer].feed_forward);
  if (experts == nullptr || experts->mlp_width == 0) return;
  mlp_norm_ = loader.upload_norm(PostMlpNorm, layer);
  experts_norm_ = loader.upload_norm(PostExpertsNorm, layer);
}

void Connection::load_streams(WeightLoader& loader, int layer, const StreamRoles& roles) {
  stream_norm_ = loader.upload_norm(roles.norm, layer, streams_);
  const bool fused = loader.spec().streams.fused;
  StoredProjection down = loader.read(layer, {fused ? roles.down_and_inject : roles.down});
  if (roles.inject && !fused) down.append(loader.read(layer, {*roles.inject}));
  down.scale_all(1 / static_cast<float>(streams_));
  down_ = loader.upload(std::move(down));
  up_ = loader.upload(loader.read(layer, {roles.up}));
}

Connection::Input Connection::read(ProgramBuilder& builder, const Tensor& residual) const {
  if (streams_ == 1) return {residual};
  const int64_t rows = residual.rows, rank = up_.weights.cols();
  const Tensor x = builder.temporary(rows, residual.cols / streams_);
  const Tensor narrow = builder.temporary(rows, down_.rows());
  const ProgramBuilder::Scope scope(builder);
  const Tensor normed = builder.temporary(rows, residual.cols);
  const Tensor hidden = builder.temporary(rows, rank, up_.input_type());
  const Tensor gates = builder.temporary(rows, residual.cols);
  builder.add(RmsNorm{residual, normed, {stream_norm_, eps_}});
  down_.add(builder, normed, narrow);
  builder.add(SigmoidGate{narrow.slice_cols(0, rank), narrow.slice_cols(0, rank), hidden});  // silu
  up_.add(builder, hidden, gates);
  builder.add(MixStreams{normed, gates, x});
  return {x, narrow.cols > rank ? narrow.slice_cols(rank, streams_) : Tensor()};
}

Destination Connection::destination(ProgramBuilder& builder, const Tensor& residual) const {
  if (streams_ == 1 && !post_norm_.tensor()) return {residual};
  return {builder.temporary(residual.rows, residual.cols / streams_), false};
}

void Connection::write(ProgramBuilder& builder, const Tensor& residual, const Destination& result,
                       const Tensor& gates, const Tensor& beside) const {
  if (result.adds) return;
  if (streams_ > 1) return builder.add(AddToStreams{result.y, gates, residual, residual, 2});
  builder.add(NormAdd{.x = result.y,
                      .norm = {post_norm_, eps_},
                      .residual = residual,
                      .y = residual,
                      .scale = scale_,
                      .z = beside,
                      .x_norm = {mlp_norm_, eps_},
                      .z_norm = {experts_norm_, eps_}});
}

}  // namespace packdot
