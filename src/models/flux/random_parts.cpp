#include "models/flux/shapes.h"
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

Checkpoint synthesize_vae(int threads) { return with_random_bf16(flux::vae_tensors({}), threads); }

}  // namespace packdot
