#include "models/network.h"

#include "io/input_file.h"
#include "models/weights_budget.h"

namespace packdot {
namespace {

/// One overload for each kind of block.
struct BlockLoader {
  using Mixer = std::variant<AttentionBlock, DeltaNetBlock>;
  using FeedForward = std::variant<MlpBlock, ExpertsBlock>;

  Mixer operator()(const AttentionSpec& spec) const {
    return AttentionBlock(loader, layer, spec, ropes[spec.rope]);
  }
  Mixer operator()(const DeltaNetSpec& spec) const { return DeltaNetBlock(loader, layer, spec); }
  FeedForward operator()(const MlpSpec& /*spec*/) const { return MlpBlock(loader, layer); }
  FeedForward operator()(const ExpertsSpec& spec) const {
    return ExpertsBlock(loader, layer, spec, most_tokens);
  }

  WeightLoader& loader;
  int layer;
  const std::vector<LoadedRope>& ropes;
  int64_t most_tokens;
};

Tensor picked(ProgramBuilder& builder, const Tensor& from, const Tensor& picks) {
  const Tensor rows = builder.temporary(picks.cols, from.cols, from.type);
  builder.add(GatherRows{from, picks, rows});
  return rows;
}

}  // namespace

Network Network::load(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
                      int64_t most_tokens) {
  struct Loader : WeightLoader {
    Network load() { return {*this, most_tokens}; }

    int64_t most_tokens;
  };
  WeightsBudget budget;
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    budget.count += element_count(tensor.shape);
    budget.bytes += tensor.nbytes;
  }
  return budget.spend(device, Loader{{checkpoint, spec, device}, most_tokens});
}

Network::Network(WeightLoader& loader, int64_t most_tokens)
    : embedding_scale_(loader.spec().embedding_scale) {
  std::vector<LoadedRope> ropes;
  for (const RopeSpec& rope : loader.spec().ropes) ropes.emplace_back(loader, rope);
  embedding_ = loader.upload(loader.read_plain(-1, {TensorRole::Embedding}));
  for (const LayerSpec& layer : loader.spec().layer_specs) {
    const BlockLoader load = {loader, static_cast<int>(layers_.size()), ropes, most_tokens};
    layers_.push_back({std::visit(load, layer.mixer), std::visit(load, layer.feed_forward)});
  }
  load_head(loader);
  nbytes_ = loader.nbytes();
}

void Network::load_head(WeightLoader& loader) {
  const ModelSpec& spec = loader.spec();
  // The scale goes into the norm, since a tied matrix also serves the embedding.
  const auto scaled = [&](std::vector<float> values) {
    for (float& value : values) value *= spec.logit_scale;
    return loader.upload(values);
  };
  head_ = embedding_;
  if (!spec.tied) {
    StoredProjection own = loader.read_plain(-1, {TensorRole::Head});
    own.bias.clear();
    head_ = loader.upload(std::move(own));
  }
  head_.norm = scaled(loader.floats(TensorRole::OutputNorm));
  head_.bias = scaled(loader.bias(TensorRole::Head));
}

Tensor Network::add_layers(ProgramBuilder& builder, ForwardPass& pass) const {
  Tensor x = builder.temporary(pass.ids.cols, embedding_.weights.cols());
  builder.add(Embed{embedding_.weights, pass.ids, x, embedding_.rotation, embedding_.signs});
  if (embedding_scale_ != 1) builder.add(WeightedSum{x, x, embedding_scale_});
  const auto add_layer = [&](int index, const auto& mixer, const auto& feed_forward) {
    const bool last = index + 1 == std::ssize(layers_);
    const Tensor result = last && pass.picks ? picked(builder, x, pass.picks) : x;
    {
      const ProgramBuilder::Scope scope(builder);
      const Tensor mixed = mixer.mix(builder, pass, x, !last || pass.wants_results);
      if (!mixed) return;
      mixer.add_output(builder, last && pass.picks ? picked(builder, mixed, pass.picks) : mixed,
                       result);
    }
    x = result;
    feed_forward.add(builder, x);
    pass.after_layer(builder, index, x);
  };
  for (int i = 0; i < std::ssize(layers_); ++i) {
    std::visit([&](const auto&... blocks) { add_layer(i, blocks...); }, layers_[i].mixer,
               layers_[i].feed_forward);
  }
  return x;
}

double Network::mean_chosen_experts(const Device& device, int64_t tokens, int64_t results) const {
  double total = 0;
  int counted = 0;
  for (const Layer& layer : layers_) {
    const auto* experts = std::get_if<ExpertsBlock>(&layer.feed_forward);
    const int64_t rows = &layer == &layers_.back() ? results : tokens;
    if (experts == nullptr || rows == 0) continue;
    total += experts->count_chosen(device, rows);
    ++counted;
  }
  return counted == 0 ? 0 : total / counted;
}

}  // namespace packdot
