// What holds for an op on every back end.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "packdot/ops.h"

namespace packdot {

class Backend;

inline constexpr int kMaxHeadSize = 256;

/// As in messages: "linear", "qk_norm_rope".
std::string_view name_of(const Op& op);

/// The M of the op's description. With none there is nothing to do.
int64_t rows_of(const Op& op);

/// Throws unless `backend` may trust the op's shapes, types, alignment and aliasing.
void check_op(const Op& op, const Backend& backend);

/// Attention::scale, with its default filled in.
inline float score_scale(const Attention& op) {
  return op.scale != 0 ? op.scale : 1 / std::sqrt(static_cast<float>(op.cache.head_size()));
}

inline PageShape shape_of(const KvPages& cache, const PageFormat& format) {
  return {format, cache.page_tokens, static_cast<int>(cache.head_size())};
}

}  // namespace packdot
