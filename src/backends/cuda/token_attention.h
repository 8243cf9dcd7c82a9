#pragma once

#include "backends/cuda/encoder.h"

namespace packdot::cuda {

/// Whether the op's step is one that a kernel can run itself.
bool is_fusable_step(const Attention& op);
/// Whether the op's compressed pages would be decoded in registers.
bool reads_whole_pages(const Attention& op);
/// Takes any Attention on f16 and compressed pages, and a fusable step.
void launch_token_attention(Encoder& encoder, const Attention& op);

}  // namespace packdot::cuda
