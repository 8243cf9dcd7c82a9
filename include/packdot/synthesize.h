// Models with real shapes and random weights, for benchmarks.
#pragma once

#include <string_view>
#include <vector>

#include "packdot/checkpoint.h"
#include "packdot/denoiser.h"
#include "packdot/export.h"

namespace packdot {

struct SynthesizeOptions {
  int layers = 0;   ///< 0: as in the real model
  int threads = 0;  ///< 0: every core
};

PACKDOT_API std::vector<std::string_view> synthetic_shapes();

/// `type` is "q4_k_m", or one format for all matrices but routers and convolutions. Tensors are
/// made as they are read.
PACKDOT_API Checkpoint synthesize(std::string_view shape, std::string_view type,
                                  const SynthesizeOptions& options = {});

/// The transformer of FLUX.2 klein, and the decoder of its VAE, in bf16 as they are published.
PACKDOT_API Checkpoint synthesize_transformer(const DenoiserConfig& config, int threads = 0);
PACKDOT_API Checkpoint synthesize_vae(int threads = 0);

/// Weights that depend only on the tensor's name and shape. A vector gets those of a norm, in F32.
PACKDOT_API PackedMatrix random_tensor(const CheckpointTensor& tensor, Format format,
                                       int threads = 0);

}  // namespace packdot
