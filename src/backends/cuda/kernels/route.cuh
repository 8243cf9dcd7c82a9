// Top-k routing of one token by one warp. It is short enough for every block of a product to
// repeat, which spares a decode step a kernel.
#pragma once

#include <climits>

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/route.h"

namespace packdot::cuda {

/// Lane j holds a token's j-th.
struct Choice {
  int expert = -1;
  float share = 0.0F;
  float norm_factor = 1.0F;
};

class Chooser {
 public:
  PACKDOT_DEVICE Chooser(const Router& router, std::byte* scratch)
      : router_(router),
        quads_(router.logits.squares_at() / 4),
        logits_(reinterpret_cast<float*>(scratch)),
        keys_(reinterpret_cast<uint32_t*>(scratch) + 4 * quads_) {}

  PACKDOT_DEVICE Choice choose(int token, int count) {
    Choice own = {.norm_factor = add_parts(token)};
    for (int j = 0; j < count; ++j) {
      const int best = take_best();
      if (lane() == j) own.expert = best;
    }
    __syncwarp();
    own.share = share_of(own.expert);
    return own;
  }

 private:
  static constexpr uint32_t kTaken = 0;

  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  /// Integers in the order of the floats, all above kTaken.
  static PACKDOT_DEVICE uint32_t key_of(float value) {
    const uint32_t bits = __float_as_uint(fmaxf(value, -INFINITY) + 0.0F);
    return bits >> 31 ? ~bits : bits | 0x80000000;
  }

  /// The loads bypass L1, since a kernel may choose before it has waited.
  PACKDOT_DEVICE Quad sum_of_parts(int token, int quad) const {
    const LogitParts& parts = router_.logits;
    float4 each[LogitParts::kMostSplits];
#pragma unroll
    for (int split = 0; split < LogitParts::kMostSplits; ++split) {
      const auto* from = reinterpret_cast<const float4*>(parts.part(token, split)) + quad;
      each[split] = split < parts.splits ? __ldcg(from) : float4{};
    }
    Quad sum = {};
    for (const float4& part : each) {
      sum = {sum.v[0] + part.x, sum.v[1] + part.y, sum.v[2] + part.z, sum.v[3] + part.w};
    }
    return sum;
  }

  /// Fills the scratch, and returns the norm's factor.
  PACKDOT_DEVICE float add_parts(int token) {
    const LogitParts& parts = router_.logits;
    const float squares =
        lane() < parts.splits ? __ldcg(parts.part(token, lane()) + parts.squares_at()) : 0.0F;
    Quad sums = sum_of_parts(token, min(lane(), quads_ - 1));
    const float mean = reduce_lanes(squares, Sum()) / static_cast<float>(router_.norm_cols);
    const float factor = router_.norm_cols > 0 ? rsqrtf(mean + router_.eps) : 1.0F;
    for (int quad = lane(); quad < quads_; quad += kWarp) {
      if (quad >= kWarp) sums = sum_of_parts(token, quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int e = 4 * quad + i;
        keys_[e] = e < parts.experts ? rate(e, sums.v[i] * factor) : kTaken;
      }
    }
    return factor;
  }

  PACKDOT_DEVICE uint32_t rate(int e, float product) {
    const float logit = logits_[e] =
        product + (router_.bias ? load_element(router_.bias, 0, e) : 0);
    finite_ &= isfinite(logit);
    if (router_.scoring == Scoring::Softmax) return key_of(logit);
    const float bias = router_.choice_bias ? load_element(router_.choice_bias, 0, e) : 0.0F;
    return key_of(1.0F / (1.0F + expf(-logit)) + bias);
  }

  /// A lane reads and marks only its own keys.
  PACKDOT_DEVICE int take_best() {
    uint32_t top = kTaken;
    int place = INT_MAX;
#pragma unroll 1
    for (int quad = lane(); quad < quads_; quad += kWarp) {
      const Words<4> keys = reinterpret_cast<const Words<4>*>(keys_)[quad];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (keys.v[i] > top) top = keys.v[i], place = 4 * quad + i;
      }
    }
    const bool holds = top == __reduce_max_sync(kAllLanes, top);
    const int best = __reduce_min_sync(kAllLanes, holds ? place : INT_MAX);
    if (place == best) keys_[best] = kTaken;
    return best;
  }

  /// In logarithms, so that very low logits still have shares.
  PACKDOT_DEVICE float share_of(int expert) const {
    const bool softmax = router_.scoring == Scoring::Softmax;
    float score = expert < 0 ? -INFINITY : logits_[expert];
    if (!softmax) score = fminf(score, 0.0F) - log1pf(expf(-fabsf(score)));
    const float most = softmax || router_.normalize ? reduce_lanes(score, Max()) : 0.0F;
    const float own = expf(score - most);
    float total = 1.0F;
    if (router_.normalize) {
      total = reduce_lanes(own, Sum());
    } else if (softmax) {
      total = 0.0F;
      for (int e = lane(); e < router_.logits.experts; e += kWarp) total += expf(logits_[e] - most);
      total = reduce_lanes(total, Sum());
    }
    return __all_sync(kAllLanes, finite_) ? router_.scale * own / total : NAN;
  }

  const Router& router_;
  int quads_;
  float* logits_;
  uint32_t* keys_;
  bool finite_ = true;
};

PACKDOT_DEVICE int32_t* expert_at(const Choices& choices, int token, int j) {
  return reinterpret_cast<int32_t*>(choices.experts.row(token)) + j;
}

PACKDOT_DEVICE float* share_at(const Choices& choices, int token, int j) {
  return reinterpret_cast<float*>(choices.shares.row(token)) + j;
}

/// -1 for one outside the matrices.
PACKDOT_DEVICE int listed_expert(const Choices& choices, int token, int j) {
  const int expert = __ldcg(expert_at(choices, token, j));
  return expert < choices.among ? max(expert, -1) : -1;
}

PACKDOT_DEVICE Choice load_choice(const Choices& choices, int token) {
  const int j = threadIdx.x % kWarp;
  if (j >= choices.per_token) return {};
  return {listed_expert(choices, token, j), __ldcg(share_at(choices, token, j))};
}

PACKDOT_DEVICE void store_choice(const Choices& choices, int token, const Choice& own) {
  const int j = threadIdx.x % kWarp;
  if (j >= choices.per_token) return;
  *expert_at(choices, token, j) = own.expert;
  *share_at(choices, token, j) = own.share;
}

}  // namespace packdot::cuda
