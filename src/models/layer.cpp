#include "models/layer.h"

namespace packdot {
namespace {

MixerHalf::Block load_mixer(WeightLoader& loader, int layer) {
  const auto& mixer = loader.spec().layer_specs[layer].mixer;
  const auto* attention = std::get_if<AttentionSpec>(&mixer);
  if (attention == nullptr) return DeltaNetBlock(loader, layer, std::get<DeltaNetSpec>(mixer));
  if (attention->latent) return LatentAttentionBlock(loader, layer, *attention, *attention->latent);
  return AttentionBlock(loader, layer, *attention);
}

}  // namespace

MixerHalf::MixerHalf(WeightLoader& loader, int layer)
    : connection(loader, layer, StreamReader::Mixer), block(load_mixer(loader, layer)) {
  if (layer == loader.spec().ngrams.layer) ngrams.emplace(loader, layer);
}

MixerHalf::Mixed MixerHalf::mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& residual,
                                bool wanted) const {
  if (ngrams) ngrams->add(builder, pass, residual);
  const Connection::Input input = connection.read(builder, residual);
  return {
      std::visit([&](const auto& own) { return own.mix(builder, pass, input.x, wanted); }, block),
      input.gates};
}

void MixerHalf::add_output(ProgramBuilder& builder, const Mixed& mixed,
                           const Tensor& residual) const {
  const ProgramBuilder::Scope scope(builder);
  const Destination result = connection.destination(builder, residual);
  std::visit([&](const BlockOutput& own) { own.add_output(builder, mixed.heads, result); }, block);
  connection.write(builder, residual, result, mixed.gates);
}

FeedForwardHalf::FeedForwardHalf(WeightLoader& loader, int layer, int64_t most_tokens)
    : connection(loader, layer, StreamReader::FeedForward) {
  const auto* routed = std::get_if<ExpertsSpec>(&loader.spec().layer_specs[layer].feed_forward);
  if (routed == nullptr || routed->mlp_width > 0) mlp.emplace(loader, layer);
  if (routed != nullptr) experts.emplace(loader, layer, *routed, most_tokens);
  if (loader.spec().layer_input_width > 0) input.emplace(loader, layer);
}

void FeedForwardHalf::add(ProgramBuilder& builder, const Tensor& residual,
                          const Tensor& inputs) const {
  const ProgramBuilder::Scope scope(builder);
  const auto [x, gates] = connection.read(builder, residual);
  const Destination result = connection.destination(builder, residual);
  const Destination beside =
      mlp && experts ? connection.destination(builder, residual) : Destination();
  if (mlp) mlp->add(builder, x, result);
  if (experts) experts->add(builder, x, mlp ? beside : result);
  connection.write(builder, residual, result, gates, beside.y);
  if (input) input->add(builder, residual, inputs);
}

}  // namespace packdot
