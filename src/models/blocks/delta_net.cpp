#include "models/blocks/delta_net.h"

#include <algorithm>

#include "core/check.h"
#include "families/tensor_table.h"

namespace packdot {
namespace {

StoredProjection read_inputs(const WeightLoader& loader, int layer, const DeltaNetSpec& spec) {
  using enum TensorRole;
  std::vector<float> norm = loader.input_norm(AttentionNorm, layer);
  if (spec.inputs == Fusion::Apart)
    return loader.read(layer, {QueryKeyValue, OutputGate}, std::move(norm));
  if (spec.inputs == Fusion::Stacked) return loader.read(layer, {DeltaInputs}, std::move(norm));
  StoredProjection grouped = loader.read(layer, {GroupedDeltaInputs}, std::move(norm));
  grouped.reorder(ungrouped_inputs(spec));
  return grouped;
}

StoredProjection read_gates(const WeightLoader& loader, int layer, const DeltaNetSpec& spec) {
  using enum TensorRole;
  std::vector<float> norm = loader.input_norm(AttentionNorm, layer);
  if (spec.gates == Fusion::Apart) return loader.read(layer, {Beta, Alpha}, std::move(norm));
  if (spec.gates == Fusion::Stacked) return loader.read(layer, {BetaAlpha}, std::move(norm));
  StoredProjection grouped = loader.read(layer, {GroupedBetaAlpha}, std::move(norm));
  const int64_t sharing = spec.heads / spec.key_heads;
  grouped.reorder(parts_together(0, spec.key_heads, {sharing, sharing}));
  return grouped;
}

}  // namespace

DeltaNetBlock::DeltaNetBlock(WeightLoader& loader, int layer, const DeltaNetSpec& spec)
    : layer_(layer), spec_(spec) {
  using enum TensorRole;
  StoredProjection inputs = read_inputs(loader, layer, spec);
  StoredProjection gates = read_gates(loader, layer, spec);
  std::vector<float> taps = loader.floats(Convolution, layer);
  std::vector<float> rates = loader.floats(DecayRates, layer);
  std::vector<float> a_bias = loader.floats(AlphaBias, layer);
  check(std::ranges::max(rates) <= 0, "tensor {} must hold -exp(A_log), which is never above 0",
        weight_name(DecayRates, layer));
  StoredProjection output = loader.read(layer, {DeltaOutput});
  output_gain_ = loader.spec().residual_scale;
  output.scale(0, output_gain_);

  // Rotated columns cannot be reordered, so all else goes back to their order.
  if (output.rotated && loader.spec().rotation.grouped_outputs && spec.order == HeadOrder::Tiled) {
    spec_.order = HeadOrder::Grouped;
    const auto grouped = [&](int64_t size, int64_t kept = 0) {
      return heads_in(spec_.order, spec, size, kept);
    };
    inputs.reorder(grouped(spec.head_size, 2 * spec.key_width()));
    inputs.reorder(grouped(spec.head_size, spec.qkv_width()));
    gates.reorder(grouped(1));
    gates.reorder(grouped(1, spec.heads));
    taps = reordered(taps, grouped(spec.head_size, 2 * spec.key_width()), DeltaNet::kTaps);
    rates = reordered(rates, grouped(1));
    a_bias = reordered(a_bias, grouped(1));
  }

  const bool together = inputs.rotated == gates.rotated;
  if (together) inputs.append(gates);
  inputs_.push_back(loader.upload(std::move(inputs)));
  if (!together) inputs_.push_back(loader.upload(std::move(gates)));
  taps_ = loader.upload(by_tap(taps, DeltaNet::kTaps), DeltaNet::kTaps);
  rates_ = loader.upload(rates);
  a_bias_ = loader.upload(a_bias);
  norm_ = loader.upload(loader.floats(DeltaNorm, layer));
  output_ = loader.upload(std::move(output));
}

Tensor DeltaNetBlock::mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x,
                          bool wanted) const {
  const int64_t values = spec_.value_width();
  const int64_t gates_at = spec_.qkv_width() + values;
  const Tensor y = builder.temporary(x.rows, values, output_.input_type());
  const ProgramBuilder::Scope scope(builder);
  const Tensor all = builder.temporary(x.rows, gates_at + int64_t{2} * spec_.heads);
  int64_t first = 0;
  for (const Projection& input : inputs_) {
    input.add(builder, x, all.slice_cols(first, input.rows()));
    first += input.rows();
  }
  pass.recur(builder, layer_,
             {.qkv = all.slice_cols(0, spec_.qkv_width()),
              .z = all.slice_cols(spec_.qkv_width(), values),
              .b = all.slice_cols(gates_at, spec_.heads),
              .a = all.slice_cols(gates_at + spec_.heads, spec_.heads),
              .taps = taps_,
              .rates = rates_,
              .a_bias = a_bias_,
              .norm = {norm_, output_.eps},
              .head_order = spec_.order,
              .y = y,
              .sigmoid_gate = spec_.sigmoid_gate});
  return wanted ? y : Tensor();
}

}  // namespace packdot
