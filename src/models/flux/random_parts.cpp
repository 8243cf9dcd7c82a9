#include "models/flux/shapes.h"
#include "models/flux/vae_shapes.h"
#include "packdot/synthesize.h"

namespace packdot {
namespace {

Checkpoint with_random_bf16(std::vector<CheckpointTensor> tensors, int threads) {
  for (CheckpointTensor& tensor : tensors) {
    tensor.type = tensor.shape.size() == 1 ? "f32" : "bf16";
    tensor.read = [tensor, threads] { return random_tensor(tensor, Format::BF16, threads); };
  }
  return {.tensors = std::move(tensors)};
}

}  // namespace

Checkpoint synthesize_transformer(const DenoiserConfig& config, int threads) {
  return with_random_bf16(flux::transformer_tensors(config), threads);
}

Checkpoint synthesize_vae(int threads) {
  std::vector<CheckpointTensor> tensors = flux::vae_tensors({});
  for (const CheckpointTensor& tensor :
       flux::vae_tensors({.blocks = 2, .half = flux::VaeHalf::Encoder})) {
    if (tensor.name.starts_with("encoder.")) tensors.push_back(tensor);
  }
  return with_random_bf16(std::move(tensors), threads);
}

}  // namespace packdot
