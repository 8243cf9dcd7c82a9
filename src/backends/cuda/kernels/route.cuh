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

  PACKDOT_DEVICE Choice choose(int token, int count, bool with_shares = true) {
    Choice own = {.norm_factor = add_parts(token)};
#pragma unroll 1
    for (int j = 0; j < min(count, router_.chosen); ++j) {
      const int best = take_best();
      if (lane() == j) own.expert = best;
    }
    __syncwarp();
    if (with_shares) own.share = share_of(own.expert);
    if (lane() >= router_.chosen && lane() < count) {
      own.expert = router_.routed;
      own.share = isnan(own.share) ? NAN : sigmoid(logits_[router_.routed]);
    }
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
  PACKDOT_DEVICE Quad sum_of_parts(const float4* from) const {
    const int splits = router_.logits.splits, pitch = quads_ + 1;
    float4 each[LogitParts::kMostSplits];
#pragma unroll
    for (int split = 0; split < LogitParts::kMostSplits; ++split) {
      each[split] = split < splits ? __ldcg(from + split * pitch) : float4{};
    }
    Quad sum = {};
    for (const float4& part : each) {
      sum = {sum.v[0] + part.x, sum.v[1] + part.y, sum.v[2] + part.z, sum.v[3] + part.w};
    }
    return sum;
  }

  /// Fills the scratch, and returns the norm's factor. Every step here adds to a decode step's
  /// time, so the biases, which few models have, get a pass of their own.
  PACKDOT_DEVICE float add_parts(int token) {
    constexpr int kSplits = LogitParts::kMostSplits;
    const LogitParts& parts = router_.logits;
    const auto* first = reinterpret_cast<const float4*>(parts.part(token, 0));
    const int split = lane() % kSplits;
    const float squares =
        split < parts.splits ? __ldcg(&first[split * (quads_ + 1) + quads_].x) : 0.0F;
    float factor = 1.0F;
#pragma unroll 1
    for (int base = 0; base < quads_; base += kWarp) {
      const int quad = base + lane();
      const Quad sums = sum_of_parts(first + min(quad, quads_ - 1));
      if (router_.norm_cols > 0) {
        factor = rsqrtf(__fdividef(reduce_lanes<kSplits>(squares, Sum()),
                                   static_cast<float>(router_.norm_cols)) +
                        router_.eps);
      }
      if (quad >= quads_) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float logit = logits_[4 * quad + i] = sums.v[i] * factor;
        keys_[4 * quad + i] = 4 * quad + i < router_.routed ? key_of(logit) : kTaken;
        finite_ &= isfinite(logit);
      }
      if (router_.bias || router_.scoring != Scoring::Softmax) {
#pragma unroll 1
        for (int e = 4 * quad; e < min(4 * quad + 4, parts.experts); ++e) rate_again(e);
      }
    }
    return factor;
  }

  PACKDOT_DEVICE void rate_again(int e) {
    float key = logits_[e] += router_.bias ? load_element(router_.bias, 0, e) : 0.0F;
    finite_ &= isfinite(key);
    if (router_.scoring == Scoring::Sigmoid) key = fast_reciprocal(1.0F + __expf(-key));
    if (router_.choice_bias) key += load_element(router_.choice_bias, 0, e);
    if (e < router_.routed) keys_[e] = key_of(key);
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
    const float* scales = router_.expert_scales;
    const float scale = router_.scale * (scales && expert >= 0 ? scales[expert] : 1.0F);
    float score = expert < 0 ? -INFINITY : logits_[expert];
    if (!softmax) score = fminf(score, 0.0F) - __logf(1.0F + __expf(-fabsf(score)));
    const float most = softmax || router_.normalize ? reduce_lanes(score, Max()) : 0.0F;
    const float own = __expf(score - most);
    float total = 1.0F;
    if (router_.normalize) {
      total = reduce_lanes(own, Sum());
    } else if (softmax) {
      total = 0.0F;
#pragma unroll 1
      for (int e = lane(); e < router_.routed; e += kWarp) total += __expf(logits_[e] - most);
      total = reduce_lanes(total, Sum());
    }
    return __all_sync(kAllLanes, finite_) ? scale * own * fast_reciprocal(total) : NAN;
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
