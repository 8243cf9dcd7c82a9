// What the names in LinearTypes mean.
#pragma once

#include <string>

#include "packdot/denoiser.h"
#include "packdot/vae.h"

namespace packdot::flux {

enum class LinearGroup : uint8_t { Double, SingleQkv, SingleMlp, SingleOutput, Conditioning, Ends };

struct LinearType {
  Format format;
  Activations activations = Activations::Fastest;
};

void check_types(const DenoiserOptions& options);

LinearType linear_type(const LinearTypes& types, LinearGroup group, const CheckpointTensor& stored);

/// The type for `quantize` that ImageOptions::text_type stands for, or nothing to keep the stored.
std::string text_encoder_type(const std::string& asked, const LinearTypes& types,
                              bool stored_as_floats);

/// A pipeline that is to run as it is stored does so in its VAE too.
VaePrecision vae_precision(const LinearTypes& types);

}  // namespace packdot::flux
