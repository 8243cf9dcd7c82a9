#pragma once

#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// Whether the op's step is one that a kernel can run itself.
bool is_fusable_step(const Attention& op);
/// Of an op with a step: whether its heads have a size, a number and a type that the kernels take.
bool has_fusable_heads(const Attention& op);
/// Whether the op's compressed pages are better decoded to shared memory, once for many tokens.
bool decodes_for_many(const Attention& op);
/// Takes any Attention, and a fusable step.
void launch_token_attention(Launcher& launcher, const Attention& op);

}  // namespace packdot::cuda
