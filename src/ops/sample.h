// Sample's checks, and its steps on the host, which the CPU back end and Sampler share.
#pragma once

#include <span>

#include "ops/operands.h"
#include "ops/sample_weights.h"

namespace packdot {

void check_operands(Operands& operands, const Sample& op);

/// Tokens outside the logits are skipped.
void apply_biases(std::span<float> logits, std::span<const LogitBias> biases,
                  const SampleSettings& settings);

/// A token, or one of Sample's two failures. `keys` is scratch, with room for every logit.
int32_t draw_token(std::span<const float> logits, const SampleSettings& settings, uint64_t* keys);

/// One row of an op in host memory. `changed` is scratch like `keys`.
void sample_row(const Sample& op, int64_t row, float* changed, uint64_t* keys);

}  // namespace packdot
