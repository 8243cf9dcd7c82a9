// Routing: a product with the router's f32 weights, and then the choice among its logits.
#pragma once

#include <array>

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/layout.h"
#include "packdot/ops.h"

namespace packdot::cuda {

/// Partial logits. A router is small, so split-K is what spreads it over the multiprocessors, and
/// whoever chooses adds the parts. The norm's factor is the same for a whole token, and waits too.
struct LogitParts {
  static constexpr int kMostSplits = 8;

  float* data;
  int experts;
  int splits;

  /// The sum of the squares of x follows the logits.
  constexpr int squares_at() const { return (experts + 3) / 4 * 4; }
  constexpr int pitch() const { return squares_at() + 4; }
  constexpr float* part(int token, int split) const {
    return data + (int64_t{token} * splits + split) * pitch();
  }
};

/// A block's share of the logits. Its warps divide K further.
struct RouterShape {
  static constexpr int kWarps = 8;
  static constexpr int kChunk = 16;  ///< columns that a warp takes at a time

  int experts;
  int tokens;

  /// In floats: a token's logits and its squares, padded against bank conflicts.
  constexpr int sums_pitch() const { return experts + 4; }
  constexpr int shared_bytes() const { return kWarps * tokens * sums_pitch() * 4; }
};

inline constexpr std::array<RouterShape, 2> kRouterShapes = {{{16, 8}, {64, 32}}};
static_assert(kRouterShapes.back().shared_bytes() <= kPortableSharedBytes);

struct RouterArgs {
  Rows x;
  Rows norm;
  Rows weights;
  int tokens;
  int cols;
  LogitParts logits;
  Rows rounded;  ///< optional, and only if plain: x times `rounded_norm`, in BF16
  Rows rounded_norm;

  /// Whether whole chunks can be read as vectors of floats.
  bool plain() const {
    const auto floats = [](const Rows& rows) { return rows.type == DType::F32 && rows.aligned(); };
    return floats(x) && floats(norm) && floats(rounded_norm) && floats(weights) &&
           cols % RouterShape::kChunk == 0;
  }
};

/// All of Route that follows the product.
struct Router {
  LogitParts logits;
  Rows bias;
  Rows choice_bias;
  const float* expert_scales;  ///< optional
  int norm_cols;               ///< 0: no norm
  float eps;
  Scoring scoring;
  bool normalize;
  float scale;
  int routed;  ///< these two leave out a shared expert
  int chosen;

  /// The shared memory of a warp that chooses: each expert's logit and its key.
  constexpr int scratch_bytes() const { return 8 * logits.squares_at(); }
};

/// Each token's experts and their shares.
struct Choices {
  Rows experts;
  Rows shares;
  int per_token;
  int among;
};

/// A warp takes a token.
struct ChooseArgs {
  static constexpr int kWarps = 4;

  Router router;
  Choices choices;
  int tokens;
  float* norm_factors;  ///< optional, written
};

Kernel<RouterArgs> router_kernel(size_t shape, bool plain);
Kernel<ChooseArgs> choose_kernel();

}  // namespace packdot::cuda
