#include "families/tensor_table.h"

#include <fmt/format.h>

namespace packdot {
namespace {

/// One overload for each kind of block.
class TableBuilder {
  using enum TensorRole;

 public:
  explicit TableBuilder(const ModelSpec& spec) : spec_(spec), width_(spec.width) {}

  std::vector<TensorSpec> build() && {
    add(Embedding, {spec_.vocabulary, width_});
    const int64_t input = spec_.layer_input_width;
    if (input > 0) {
      add(LayerEmbeddings, {spec_.vocabulary, spec_.layers * input});
      add(LayerProjection, {spec_.layers * input, width_});
      add(LayerProjectionNorm, {input});
    }
    if (spec_.ngrams.layer >= 0) add(LayerEmbeddings, {spec_.ngrams.rows, spec_.ngrams.row_width});
    for (const LayerSpec& layer : spec_.layer_specs) {
      if (++layer_ == spec_.ngrams.layer) add_ngrams();
      if (layer_ == spec_.layers) add_mtp();
      add_input(AttentionNorm, StreamReader::Mixer);
      std::visit(*this, layer.mixer);
      if (spec_.post_norms) add(PostAttentionNorm, {width_});
      add_input(spec_.feed_forward_norm, StreamReader::FeedForward);
      std::visit(*this, layer.feed_forward);
      if (spec_.post_norms) add(PostFeedForwardNorm, {width_});
      if (input > 0) {
        add(LayerInputGate, {input, width_});
        add(LayerInputOutput, {width_, input});
        add(LayerInputNorm, {width_});
      }
      if (spec_.layer_scales) add(LayerScale, {1});
    }
    layer_ = -1;
    add_input(OutputNorm, StreamReader::Head);
    if (!spec_.tied) add(Head, {spec_.vocabulary, width_});
    return std::move(table_);
  }

  void operator()(const AttentionSpec& own) {
    if (own.latent) return add_latent(own, *own.latent);
    const int interleaved =
        spec_.ropes[own.rope].pairing == RopePairing::Adjacent ? own.head_size : 0;
    const bool has_keys = own.cache_of < 0, has_values = has_keys && !own.values_from_keys;
    if (own.fused) {
      add(QueryKeyValue, {own.q_rows() + 2 * own.kv_width(), width_});
    } else {
      add(Query, {own.q_rows(), width_}, interleaved);
      if (has_keys) add(Key, {own.kv_width(), width_}, interleaved);
      if (has_values) add(Value, {own.kv_width(), width_});
    }
    if (own.qk_norm) add(QueryNorm, {own.head_size}, interleaved);
    if (own.qk_norm && has_keys) add(KeyNorm, {own.head_size}, interleaved);
    if (own.sinks) add(Sinks, {own.heads});
    if (const IndexSpec& index = own.index; index.heads > 0) {
      add(IndexQuery, {int64_t{index.heads} * index.head_size, width_});
      add(IndexKey, {index.head_size, width_});
      add(IndexQueryNorm, {index.head_size});
      add(IndexKeyNorm, {index.head_size});
    }
    add(AttentionOutput, {width_, own.q_width()});
  }

  void operator()(const DeltaNetSpec& own) {
    if (own.inputs == Fusion::Apart) {
      add(QueryKeyValue, {own.qkv_width(), width_});
      add(OutputGate, {own.value_width(), width_});
    } else {
      add(own.inputs == Fusion::Stacked ? DeltaInputs : GroupedDeltaInputs,
          {own.qkv_width() + own.value_width(), width_});
    }
    if (own.gates == Fusion::Apart) {
      add(Beta, {own.heads, width_});
      add(Alpha, {own.heads, width_});
    } else {
      add(own.gates == Fusion::Stacked ? BetaAlpha : GroupedBetaAlpha,
          {int64_t{2} * own.heads, width_});
    }
    add(Convolution, {own.qkv_width(), DeltaNet::kTaps});
    add(DecayRates, {own.heads});
    add(AlphaBias, {own.heads});
    add(DeltaNorm, {own.head_size});
    add(DeltaOutput, {width_, own.value_width()});
  }

  void operator()(const MlpSpec& own) {
    add(Gate, {own.width, width_});
    add(Up, {own.width, width_});
    add(Down, {width_, own.width});
  }

  void operator()(const ExpertsSpec& own) {
    if (own.mlp_width > 0) {
      (*this)(MlpSpec{own.mlp_width});
      for (const TensorRole norm : {RouterNorm, ExpertsNorm, PostMlpNorm, PostExpertsNorm})
        add(norm, {width_});
      add(ExpertScales, {own.count});
    }
    add(Router, {own.count, width_});
    if (own.choice_bias) add(ChoiceBias, {own.count});
    if (own.fused) {
      add(ExpertGatesAndUps, {own.count, int64_t{2} * own.width, width_});
    } else {
      add(ExpertGates, {own.count, own.width, width_});
      add(ExpertUps, {own.count, own.width, width_});
    }
    add(ExpertDowns, {own.count, width_, own.width});
    if (own.shared_width == 0) return;
    if (own.shared_gate) add(SharedRouter, {width_});
    add(SharedGate, {own.shared_width, width_});
    add(SharedUp, {own.shared_width, width_});
    add(SharedDown, {width_, own.shared_width});
  }

 private:
  /// A norm, or the weights that mix the streams in its place.
  void add_input(TensorRole norm, StreamReader reader) {
    const auto [count, rank, fused] = spec_.streams;
    if (count == 1) return add(norm, {width_});
    const StreamRoles roles = stream_roles(reader);
    const int64_t all = count * width_;
    add(roles.norm, {all});
    if (roles.inject && fused) {
      add(roles.down_and_inject, {rank + count, all});
    } else {
      add(roles.down, {rank, all});
      if (roles.inject) add(*roles.inject, {count, all});
    }
    add(roles.up, {all, rank});
  }

  void add_mtp() {
    for (const TensorRole norm : {MtpEmbeddingNorm, MtpHiddenNorm, MtpOutputNorm})
      add(norm, {width_});
    add(MtpProjection, {width_, 2 * width_});
  }

  void add_ngrams() {
    const int64_t all = spec_.streams.count * width_;
    add(NgramKey, {all, spec_.ngrams.width()});
    add(NgramValue, {width_, spec_.ngrams.width()});
    for (const TensorRole norm : {NgramKeyNorm, NgramQueryNorm, NgramConvolutionNorm})
      add(norm, {all});
    add(NgramConvolution, {all, spec_.ngrams.taps});
  }

  void add_latent(const AttentionSpec& own, const LatentSpec& latent) {
    const int64_t heads = own.heads;
    add(QueryDown, {latent.query_rank, width_});
    add(QueryLatentNorm, {latent.query_rank});
    add(QueryUp, {heads * (latent.plain_size + own.head_size - latent.rank), latent.query_rank});
    add(LatentDown, {own.head_size, width_});
    add(LatentNorm, {latent.rank});
    add(KeyUp, {heads, latent.rank, latent.plain_size});
    add(ValueUp, {heads, latent.value_size, latent.rank});
    add(AttentionOutput, {width_, heads * latent.value_size});
  }

  void add(TensorRole role, std::vector<int64_t> shape, int interleaved_head = 0) {
    table_.push_back({role, layer_, tensor_name(role, layer_), hf_name_of(spec_, role, layer_),
                      std::move(shape), interleaved_head});
  }

  const ModelSpec& spec_;
  int64_t width_;
  int layer_ = -1;
  std::vector<TensorSpec> table_;
};

}  // namespace

StreamRoles stream_roles(StreamReader reader) {
  using enum TensorRole;
  if (reader == StreamReader::Head) return {OutputStreamNorm, OutputStreamDown, OutputStreamUp};
  if (reader == StreamReader::Mixer)
    return {MixerStreamNorm, MixerStreamDown, MixerStreamUp, MixerStreamInject,
            MixerStreamDownAndInject};
  return {FeedForwardStreamNorm, FeedForwardStreamDown, FeedForwardStreamUp,
          FeedForwardStreamInject, FeedForwardStreamDownAndInject};
}

std::string hf_name_of(const ModelSpec& spec, TensorRole role, int layer) {
  const auto own = spec.hf_names.find(role);
  const std::string_view name = own != spec.hf_names.end() ? own->second : info_of(role).hf_name;
  if (layer < 0) return std::string(name);
  if (layer < spec.layers) return fmt::format("model.layers.{}.{}", layer, name);
  return fmt::format("mtp.{}{}", info_of(role).of_mtp() ? "" : "layers.0.", name);
}

std::vector<TensorSpec> tensor_table(const ModelSpec& spec) { return TableBuilder(spec).build(); }

}  // namespace packdot
