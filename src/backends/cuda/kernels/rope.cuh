#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/rope.h"

namespace packdot::cuda {

/// Two elements of a head that turn together.
struct RopePair {
  float2 value = {0.0F, 0.0F};
  float2 weight = {1.0F, 1.0F};

  /// The columns of pair j, counted in its head.
  static PACKDOT_DEVICE int2 cols(const RopeArgs& args, int j) {
    return args.adjacent ? int2{2 * j, 2 * j + 1} : int2{j, j + args.pairs};
  }

  static PACKDOT_DEVICE RopePair load(const RopeArgs& args, int j, const std::byte* head,
                                      DType type, const std::byte* weights, DType weight_type) {
    const int2 at = cols(args, j);
    RopePair pair;
    pair.value = {load_element(head, type, at.x), load_element(head, type, at.y)};
    if (weights) {
      pair.weight = {load_element(weights, weight_type, at.x),
                     load_element(weights, weight_type, at.y)};
    }
    return pair;
  }

  PACKDOT_DEVICE float squares() const { return value.x * value.x + value.y * value.y; }

  /// The cosine and sine of the angle at a position.
  static PACKDOT_DEVICE float2 turn(float position, float frequency) {
    // As accurate as the f32 angle at any position. Unlike sincosf it needs no stack, and costs the
    // same for large angles.
    const double half_turns = position * frequency * 0.31830988618379067;
    float sine, cosine;
    sincospif(static_cast<float>(half_turns - 2.0 * rint(0.5 * half_turns)), &sine, &cosine);
    return {cosine, sine};
  }

  PACKDOT_DEVICE float2 turned(float2 turn, float factor) const {
    const float a = value.x * factor * weight.x;
    const float b = value.y * factor * weight.y;
    return {a * turn.x - b * turn.y, a * turn.y + b * turn.x};
  }
};

/// What the norm of a warp's head multiplies by, given the squares of this lane's elements.
PACKDOT_DEVICE float norm_factor(const RopeArgs& args, const RotatedHeads& heads, float squares) {
  if (!heads.norm_weight) return 1.0F;
  const float mean = __fdividef(reduce_lanes(squares, Sum()), static_cast<float>(2 * args.pairs));
  return rsqrtf(mean + heads.eps);
}

PACKDOT_DEVICE void prefetch_rope_constants(const RopeArgs& args, const RotatedHeads& heads) {
  const int first = 16 * (threadIdx.x % kWarp);
  if (heads.norm_weight && first < 2 * args.pairs) {
    prefetch_to_l2(heads.norm_weight.data + first * size_of(heads.norm_weight.type));
  }
  if (first < args.pairs) prefetch_to_l2(args.frequencies + first);
}

}  // namespace packdot::cuda
