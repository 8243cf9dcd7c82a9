// The arithmetic that makes Sample draw alike on every device. shaders/sample.wgsl repeats it.
//
// A token's *drop* is how far its logit lies below the largest, in f32. Tokens rank by drop and
// then by number. Their weights are integers, whose sums do not depend on the order of the terms.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "packdot/ops.h"

namespace packdot {

inline constexpr int64_t kMostSampledLogits = int64_t{1} << 24;
/// The logit of a token that is not allowed. WGSL has no infinity.
inline constexpr float kBanned = -FLT_MAX;
inline constexpr uint32_t kTopWeight = 1U << 31;

constexpr int64_t mask_words(int64_t tokens) { return (tokens + 31) / 32; }

constexpr bool is_greedy(const SampleSettings& row) { return !(row.scale > 0) || row.top_k == 1; }

/// Within these limits a banned token has no weight, and a drop of zero has all.
constexpr float scale_of(const SampleSettings& row) { return std::clamp(row.scale, 1e-20F, 1e30F); }

/// Compile it without fused multiply-adds.
constexpr float biased(float logit, const LogitBias& bias, const SampleSettings& row) {
  if (logit <= kBanned || !(bias.offset > kBanned)) return kBanned;
  if (bias.repeated != 0) logit *= logit > 0 ? row.positive_factor : row.negative_factor;
  logit += bias.offset;
  return logit > kBanned ? std::min(logit, FLT_MAX) : kBanned;
}

constexpr bool has_weight(float drop, float scale) { return drop * scale < 31; }

/// 2^(31 - drop · scale), within 1e-4 before it is rounded down, and at least 1. It `has_weight`.
constexpr uint32_t weight_of(float drop, float scale) {
  const auto fixed = static_cast<uint32_t>(drop * scale * 65536);
  const uint32_t fraction = fixed & 0xFFFF;
  uint32_t slope = 449;
  slope = 3488 - (slope * fraction >> 16);
  slope = 15692 - (slope * fraction >> 16);
  slope = 45421 - (slope * fraction >> 16);
  return (kTopWeight - (slope * fraction >> 1)) >> (fixed >> 16);
}

/// `weight` times a `fraction` out of 2³², rounded down.
constexpr uint64_t part_of(uint64_t weight, uint32_t fraction) {
  return (weight >> 32) * fraction + ((weight & UINT32_MAX) * fraction >> 32);
}

/// Top-p keeps the tokens up to the one at which the running sum passes this.
constexpr uint64_t top_p_target(const SampleSettings& row, uint64_t total) {
  const auto fraction = static_cast<uint32_t>(row.top_p > 0 ? row.top_p * 0x1p32F : 0);
  return std::max<uint64_t>(part_of(total, fraction), 1) - 1;
}

/// The least weight that min-p keeps.
constexpr uint32_t least_weight(const SampleSettings& row) {
  return static_cast<uint32_t>(row.min_p > 0 ? std::min(row.min_p, 1.0F) * 0x1p31F : 0);
}

}  // namespace packdot
