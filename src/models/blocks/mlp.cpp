#include "models/blocks/mlp.h"

namespace packdot {

MlpBlock::MlpBlock(WeightLoader& loader, int layer) : output_gain_(loader.spec().residual_scale) {
  using enum TensorRole;
  gate_up_ = loader.upload(
      loader.read(layer, {Gate, Up}, loader.floats(loader.spec().feed_forward_norm, layer)));
  StoredProjection down = loader.read(layer, {Down});
  down.scale(0, output_gain_);
  down_ = loader.upload(std::move(down));
}

void MlpBlock::add(ProgramBuilder& builder, const Tensor& x) const {
  const ProgramBuilder::Scope scope(builder);
  add_output(builder, hidden(builder, x), x);
}

Tensor MlpBlock::hidden(ProgramBuilder& builder, const Tensor& x) const {
  const Tensor y = builder.temporary(x.rows, down_.weights.cols(), down_.input_type());
  if (gate_up_.uniform()) {
    gate_up_.add(builder, x, y, Projection::Ending::SwiGlu);
  } else {
    const ProgramBuilder::Scope scope(builder);
    const Tensor both = builder.temporary(x.rows, 2 * y.cols);
    gate_up_.add(builder, x, both);
    builder.add(SwiGlu{both, y});
  }
  return y;
}

}  // namespace packdot
