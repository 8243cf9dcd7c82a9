// What Gemma 3 and 4 share: sandwich norms, GeGLU, and windows beside global layers that have a
// RoPE of their own.
#pragma once

#include "families/family.h"

namespace packdot {

/// Returns which layers have the window.
std::vector<bool> import_gemma(HfConfig& config, const Fields& global_rope,
                               const Fields& window_rope);
/// All but the layers. The RoPE tables are kGlobalRope and kWindowRope.
void describe_gemma(SpecReader& model, int global_size, int window_size);

inline constexpr int kGlobalRope = 0, kWindowRope = 1;
inline constexpr int kGemmaPeriod = 6;

}  // namespace packdot
