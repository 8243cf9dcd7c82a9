#include "models/network.h"

#include <utility>

#include "io/input_file.h"
#include "models/weights_budget.h"
#include "packdot/host.h"

namespace packdot {
namespace {

Tensor picked(ProgramBuilder& builder, const Tensor& from, const Tensor& picks) {
  if (!from || !picks) return from;
  const Tensor rows = builder.temporary(picks.cols, from.cols, from.type);
  builder.add(GatherRows{from, picks, rows});
  return rows;
}

std::optional<uint64_t> room_with_host(std::span<const Placement> placements) {
  std::optional<uint64_t> room = free_host_memory();
  if (!room) return room;
  for (const Placement& each : placements) *room += each.gpu_room();
  return room;
}

}  // namespace

Network Network::load(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
                      const PassSize& most, const LayerSplit* split,
                      std::span<Placement> placements, const AdapterSet* adapters) {
  struct Loader : WeightLoader {
    Network load() { return {*this, most, split}; }

    PassSize most;
    const LayerSplit* split;
  };
  WeightsBudget budget;
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    if (spec.ngrams.layer >= 0 && tensor.name == weight_name(TensorRole::LayerEmbeddings)) continue;
    budget.count += element_count(tensor.shape);
    budget.bytes += tensor.nbytes;
  }
  if (!placements.empty() && std::ranges::all_of(placements, &Placement::has_choice)) {
    budget.check_room(device.info().name + " with the CPU", room_with_host(placements));
  } else if (placements.size() <= 1) {
    budget.check_room(device);
  }
  return budget.spend(Loader{{checkpoint, spec, device, placements, adapters}, most, split});
}

Network::Network(WeightLoader& loader, const PassSize& most, const LayerSplit* split)
    : embedding_(loader.upload(loader.read_plain(-1, {TensorRole::Embedding}))),
      embedding_scale_(loader.spec().embedding_scale),
      streams_(loader.spec().streams.count),
      logit_cap_(loader.spec().logit_cap) {
  const ModelSpec& spec = loader.spec();
  if (spec.layer_input_width > 0) layer_inputs_.emplace(loader);
  for (int layer = 0; layer < spec.layers; ++layer) {
    const size_t member = split != nullptr ? split->member_of(layer) : 0;
    loader.move_to(member);
    layers_.push_back({member, {loader, layer}, {loader, layer, most.tokens}});
    const auto* attention = std::get_if<AttentionSpec>(&spec.layer_specs[layer].mixer);
    if (attention == nullptr || attention->cache_of < 0) last_caching_ = layer;
  }
  loader.move_to(0);
  ending_ = Connection(loader, -1, StreamReader::Head);
  load_head(loader);
  head_.most_tokens = most.predictions;
  if (spec.has_mtp()) {
    const size_t without = loader.nbytes();
    mtp_ = std::make_unique<MtpHead>(loader, embedding_, head_, most);
    mtp_step_bytes_ = loader.nbytes() - without + head_.weights.nbytes();
  }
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
  if (spec.tied) {
    loader.adapt_tied_head(head_);
  } else {
    StoredProjection own = loader.read_plain(-1, {TensorRole::Head});
    own.bias.clear();
    head_ = loader.upload(std::move(own));
  }
  head_.norm = scaled(loader.input_norm(TensorRole::OutputNorm));
  head_.bias = scaled(loader.bias(TensorRole::Head));
  // Its rounding would go straight into the logits, and it seldom has enough tokens to gain.
  head_.activations = Activations::Fastest;
}

Tensor Network::embed(ProgramBuilder& builder, const Tensor& ids) const {
  const Tensor x = builder.temporary(ids.cols, embedding_.weights.cols());
  builder.add(Embed{embedding_.weights, ids, x, embedding_.rotation, embedding_.signs});
  if (embedding_scale_ != 1) builder.add(WeightedSum{x, x, embedding_scale_});
  if (streams_ == 1) return x;
  const Tensor streams = builder.temporary(x.rows, streams_ * x.cols);
  builder.add(AddToStreams{.x = x, .y = streams});
  return streams;
}

Tensor Network::add_layers(ProgramBuilder& builder, ForwardPass& pass) const {
  Tensor x = embed(builder, pass.ids);
  builder.adapters = pass.adapters;
  Tensor inputs = layer_inputs_ ? layer_inputs_->add(builder, pass.ids, x) : Tensor();
  const int count = static_cast<int>(layers_.size());
  const int last_whole = pass.attends_to_picks || !pass.wants_results ? last_caching_ : count - 1;
  for (int i = 0; i < count; ++i) {
    const auto& [member, mixer, feed_forward] = layers_[i];
    builder.move_to(member, {&x, &inputs});
    pass.move_to(member);
    builder.adapters = i > last_whole && pass.picks ? pass.result_adapters : pass.adapters;
    const Tensor picks = i == last_whole ? pass.picks : Tensor();
    const Tensor kept = picks ? builder.temporary(picks.cols, x.cols) : x;
    inputs = picked(builder, inputs, picks);
    {
      const ProgramBuilder::Scope scope(builder);
      const auto [heads, gates] =
          mixer.mix(builder, pass, x, i != last_whole || pass.wants_results);
      if (!heads) return {};
      if (picks) {
        builder.add(GatherRows{x, picks, kept});
        builder.adapters = pass.result_adapters;
      }
      mixer.add_output(builder, {picked(builder, heads, picks), picked(builder, gates, picks)},
                       kept);
    }
    x = kept;
    feed_forward.add(builder, x, inputs);
    pass.after_layer(builder, i, x);
  }
  builder.move_to(0, {&x});
  pass.move_to(0);
  builder.adapters = pass.picks ? pass.result_adapters : pass.adapters;
  return ending_.read(builder, x).x;
}

Tensor Network::add_layers_and_mtp(ProgramBuilder& builder, CachedPass& pass) const {
  const Tensor picks = std::exchange(pass.picks, {});
  pass.wants_results = true;
  const Tensor x = add_layers(builder, pass);
  mtp_->follow(builder, pass, [&](const Tensor& y) { add_final_norm(builder, x, y); });
  builder.adapters = pass.result_adapters;
  return picked(builder, x, picks);
}

void Network::add_head(ProgramBuilder& builder, const Tensor& x, const Tensor& logits) const {
  head_.add(builder, x, logits);
  if (logit_cap_ > 0) builder.add(SoftCap{logits, logits, logit_cap_});
}

void Network::add_final_norm(ProgramBuilder& builder, const Tensor& x, const Tensor& y) const {
  builder.add(head_.norm.tensor() ? Op(RmsNorm{x, y, {head_.norm, head_.eps}}) : WeightedSum{x, y});
}

double Network::mean_chosen_experts(const Device& device, int64_t tokens, int64_t results) const {
  double total = 0;
  int counted = 0;
  for (const Layer& layer : layers_) {
    const std::optional<ExpertsBlock>& experts = layer.feed_forward.experts;
    const int64_t rows = &layer >= &layers_[last_caching_] ? results : tokens;
    if (!experts || rows == 0) continue;
    total += experts->count_chosen(device.members()[layer.member], rows);
    ++counted;
  }
  return counted == 0 ? 0 : total / counted;
}

}  // namespace packdot
