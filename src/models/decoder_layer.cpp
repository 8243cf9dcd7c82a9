#include "models/decoder_layer.h"

#include <algorithm>

namespace packdot {

QkNormRope rope_of(const DecoderSettings& settings, const DecoderWeights& weights,
                   const DecoderLayer& layer, const Tensor& q, const Tensor& k,
                   const Tensor& positions) {
  return {.q = q,
          .k = k,
          .positions = positions,
          .frequencies = weights.rope_frequencies,
          .magnitude = weights.rope_magnitude,
          .pairing = settings.pairing,
          .q_norm = {layer.q_norm, settings.norm_eps},
          .k_norm = {layer.k_norm, settings.norm_eps}};
}

FeedForward::FeedForward(const Device& device, const DecoderSettings& settings,
                         const DecoderWeights& weights, int64_t tokens)
    : hidden_(device.allocate(DType::F32, tokens, settings.ffn_width)) {
  const auto fused = [](const DecoderLayer& layer) { return layer.gate_up.weights.uniform(); };
  if (!std::ranges::all_of(weights.layers, fused)) {
    gate_up_ = device.allocate(DType::F32, tokens, int64_t{2} * settings.ffn_width);
  }
}

void FeedForward::add(const DecoderSettings& settings, const DecoderLayer& layer, const Tensor& x,
                      std::vector<Op>& ops) const {
  const Tensor hidden = view(hidden_, x.rows, layer.down.weights.preferred_input());
  if (layer.gate_up.weights.uniform()) {
    Linear fused = project(settings, layer.gate_up, x, hidden);
    fused.swiglu = true;
    ops.emplace_back(std::move(fused));
  } else {
    const Tensor gate_up = view(gate_up_, x.rows);
    ops.emplace_back(project(settings, layer.gate_up, x, gate_up));
    ops.emplace_back(SwiGlu{gate_up, hidden});
  }
  ops.emplace_back(added(project(settings, layer.down, hidden, x)));
}

}  // namespace packdot
