#include "models/blocks/mlp.h"

namespace packdot {

MlpBlock::MlpBlock(WeightLoader& loader, int layer) {
  using enum TensorRole;
  gate_up_ = loader.upload(
      loader.read(layer, {Gate, Up}, loader.floats(loader.spec().feed_forward_norm, layer)));
  StoredProjection down = loader.read(layer, {Down});
  down.scale(0, loader.spec().residual_scale);
  down_ = loader.upload(std::move(down));
}

void MlpBlock::add(ProgramBuilder& builder, const Tensor& x) const {
  const ProgramBuilder::Scope scope(builder);
  const Tensor hidden = builder.temporary(x.rows, down_.weights.cols(), down_.input_type());
  if (gate_up_.weights.uniform()) {
    Linear fused = gate_up_(x, hidden);
    fused.swiglu = true;
    builder.add(std::move(fused));
  } else {
    const Tensor both = builder.temporary(x.rows, 2 * hidden.cols);
    builder.add(gate_up_(x, both));
    builder.add(SwiGlu{both, hidden});
  }
  builder.add(added(down_(hidden, x)));
}

}  // namespace packdot
