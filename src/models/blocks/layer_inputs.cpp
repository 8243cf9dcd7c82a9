#include "models/blocks/layer_inputs.h"

#include <cmath>
#include <numbers>

namespace packdot {

LayerInputs::LayerInputs(WeightLoader& loader)
    : table_(loader.upload(loader.read_plain(-1, {TensorRole::LayerEmbeddings}))),
      norm_(loader.upload_norm(TensorRole::LayerProjectionNorm)) {
  StoredProjection projection = loader.read(-1, {TensorRole::LayerProjection});
  projection.scale(0, 1 / std::sqrt(static_cast<float>(loader.spec().width)));
  projection_ = loader.upload(std::move(projection));
}

Tensor LayerInputs::add(ProgramBuilder& builder, const Tensor& ids, const Tensor& embedded) const {
  constexpr float kShare = 1 / std::numbers::sqrt2_v<float>;
  const Tensor inputs = builder.temporary(embedded.rows, projection_.rows());
  const ProgramBuilder::Scope scope(builder);
  const Tensor rows = builder.temporary(inputs.rows, inputs.cols);
  builder.add(Embed{table_.weights, ids, rows});
  projection_.add(builder, embedded, inputs);
  builder.add(RmsNorm{inputs, inputs, {norm_, projection_.eps}});
  builder.add(WeightedSum{inputs, inputs, kShare, rows,
                          kShare * std::sqrt(static_cast<float>(norm_.tensor().cols))});
  return inputs;
}

LayerInputBlock::LayerInputBlock(WeightLoader& loader, int layer)
    : layer_(layer),
      activation_(loader.spec().activation),
      gate_(loader.upload(loader.read(layer, {TensorRole::LayerInputGate}))),
      output_(loader.upload(loader.read(layer, {TensorRole::LayerInputOutput}))),
      norm_(loader.upload_norm(TensorRole::LayerInputNorm, layer)),
      scale_(loader.spec().layer_scales ? loader.floats(TensorRole::LayerScale, layer).front()
                                        : 1) {}

void LayerInputBlock::add(ProgramBuilder& builder, const Tensor& x, const Tensor& inputs) const {
  const ProgramBuilder::Scope scope(builder);
  const int64_t width = gate_.rows();
  const Tensor gates = builder.temporary(x.rows, width);
  const Tensor hidden = builder.temporary(x.rows, width, output_.input_type());
  const Tensor result = builder.temporary(x.rows, x.cols);
  gate_.add(builder, x, gates);
  builder.add(SwiGlu{gates, hidden, activation_, inputs.slice_cols(layer_ * width, width)});
  output_.add(builder, hidden, result);
  builder.add(NormAdd{result, {norm_, output_.eps}, x, x, scale_});
}

}  // namespace packdot
