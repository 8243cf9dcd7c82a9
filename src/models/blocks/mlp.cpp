#include "models/blocks/mlp.h"

namespace packdot {

MlpBlock::MlpBlock(WeightLoader& loader, int layer) : activation_(loader.spec().activation) {
  using enum TensorRole;
  gate_up_ = loader.upload(
      loader.read(layer, {Gate, Up}, loader.input_norm(loader.spec().feed_forward_norm, layer)));
  StoredProjection down = loader.read(layer, {Down});
  output_gain_ = loader.spec().residual_scale;
  down.scale(0, output_gain_);
  output_ = loader.upload(std::move(down));
}

void MlpBlock::add(ProgramBuilder& builder, const Tensor& x, const Destination& to) const {
  const ProgramBuilder::Scope scope(builder);
  add_output(builder, hidden(builder, x), to);
}

Tensor MlpBlock::hidden(ProgramBuilder& builder, const Tensor& x) const {
  const Tensor y = builder.temporary(x.rows, output_.weights.cols(), output_.input_type());
  if (gate_up_.uniform()) {
    gate_up_.add(builder, x, y, Projection::Ending::SwiGlu, activation_);
  } else {
    const ProgramBuilder::Scope scope(builder);
    const Tensor both = builder.temporary(x.rows, 2 * y.cols);
    gate_up_.add(builder, x, both);
    builder.add(SwiGlu{both, y, activation_});
  }
  return y;
}

}  // namespace packdot
