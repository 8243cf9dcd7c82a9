// Activations as 16-bit integers, whose two bytes are two columns of an integer MMA.
#pragma once

#include <functional>

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/range_matvec.h"

namespace packdot::cuda {

/// What turns a granule's integer sum of codes into its sum of levels.
struct alignas(8) GranuleTerms {
  float factor;
  float offset;
};

/// A block's tokens in shared memory. A warp stages a *run* of columns at a time, which share a
/// step.
template <SchemeId Id>
class IntegerTokens {
  using Plan = RangePlan;
  static constexpr int kBits = scheme_of(Id).bits;
  static constexpr int kGranule = scheme_of(Id).granule;
  static constexpr int kRun = 8 * kWarp;
  static constexpr int kRound = Plan::kWarps * kRun;
  /// A level is this many times its code, less one.
  static constexpr int kCodeWorth = kBits == 1 ? 2 : 1;

 public:
  PACKDOT_DEVICE IntegerTokens(const MatvecArgs& args, std::byte* first)
      : args_(args), first_(first) {}

  /// A token's low bytes or its high ones, in the order of Operand::Bytes.
  PACKDOT_DEVICE std::byte* bytes(int m, int high) const {
    constexpr Plan kPlan(Id, true);
    return first_ + m * kPlan.token_pitch(cols()) + high * Plan::row_pitch(cols());
  }
  PACKDOT_DEVICE GranuleTerms* terms(int m) const {
    return reinterpret_cast<GranuleTerms*>(bytes(m, 2));
  }
  PACKDOT_DEVICE std::byte* end() const { return bytes(args_.tokens, 0); }

  /// Returns this warp's share of the sum of squares, for F32. The norm's factor is the same for a
  /// whole token, so it waits for the outputs. `meanwhile` is called at least once, while loads are
  /// on their way.
  template <class Meanwhile>
  PACKDOT_DEVICE float stage(int m, int warp, Meanwhile meanwhile) const {
    if (warp * kRun >= cols()) meanwhile();
    if (args_.x.type == DType::F32) return stage_floats(m, warp, meanwhile);
    stage_halves(m, warp, meanwhile);
    return 0.0F;
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE int cols() const { return args_.weights.cols; }

  /// Two lanes stage 16 columns. Each has four of the first eight, and four of the last.
  template <class Four>
  static PACKDOT_DEVICE void load(Four (&to)[2], const void* row, int first) {
    const Four* from = static_cast<const Four*>(row) + first / 4 + lane() / 2 * 4 + lane() % 2;
    to[0] = from[0], to[1] = from[2];
  }

  template <class Meanwhile>
  PACKDOT_DEVICE float stage_floats(int m, int warp, Meanwhile meanwhile) const {
    float squares = 0.0F;
#pragma unroll 1
    for (int first = warp * kRun; first < cols(); first += 2 * kRound) {
      Words<4> values[2][2], weights[2][2];
#pragma unroll
      for (int round = 0; round < 2 && first + round * kRound < cols(); ++round) {
        load(values[round], args_.x.row(m), first + round * kRound);
        if (args_.norm) load(weights[round], args_.norm, first + round * kRound);
      }
      meanwhile();
#pragma unroll
      for (int round = 0; round < 2 && first + round * kRound < cols(); ++round) {
        Floats<8> x;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          x.v[i] = __uint_as_float(values[round][i / 4].v[i % 4]);
          squares = fmaf(x.v[i], x.v[i], squares);
          if (args_.norm) x.v[i] *= __uint_as_float(weights[round][i / 4].v[i % 4]);
        }
        quantize(x, m, first + round * kRound);
      }
    }
    return reduce_lanes(squares, Sum());
  }

  /// A feed-forward's second product has a long input, so more rounds load at once.
  template <class Meanwhile>
  PACKDOT_DEVICE void stage_halves(int m, int warp, Meanwhile meanwhile) const {
    constexpr int kRounds = 5;
#pragma unroll 1
    for (int first = warp * kRun; first < cols(); first += kRounds * kRound) {
      Words<2> pairs[kRounds][2] = {};
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (first + round * kRound < cols())
          load(pairs[round], args_.x.row(m), first + round * kRound);
      }
      meanwhile();
#pragma unroll
      for (int round = 0; round < kRounds && first + round * kRound < cols(); ++round) {
        Floats<8> x;
#pragma unroll
        for (int i = 0; i < 8; ++i) x.v[i] = widen_bf16(pairs[round][i / 4].v[i / 2 % 2], i % 2);
        quantize(x, m, first + round * kRound);
      }
    }
  }

  /// The step is a power of two. An infinity or NaN ends up in it, and so in every output.
  PACKDOT_DEVICE void quantize(const Floats<8>& x, int m, int first) const {
    float own = 0x1p-100F;  // keeps the step normal
    for (const float value : x.v) own = MaxOrNan()(own, fabsf(value));
    // Two signed bytes reach only 32,639.
    const uint32_t largest = __reduce_max_sync(kAllLanes, __float_as_uint(own * 1.005F));
    const uint32_t exponent = (largest >> 23) - 14;
    const float step = isfinite(__uint_as_float(largest)) ? __uint_as_float(exponent << 23) : NAN;
    // Every other 16 columns of 1-bit codes are 4 times too large.
    const int gain_bits = kBits == 1 ? lane() & 2 : 0;
    const float inverse = __uint_as_float((254 - exponent - gain_bits) << 23);

    // With 128 added, the high byte is rounded for a low byte that is signed.
    constexpr float kBias = kRounder + 128;
    uint32_t biased[8];
    uint32_t sum = 0 - 8 * __float_as_uint(kBias);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += biased[i] = __float_as_uint(fmaf(x.v[i], inverse, kBias));
    const int total = reduce_lanes<kGranule / 8>(static_cast<int>(sum << gain_bits), std::plus());

    Words<2> low, high;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t even = __byte_perm(biased[2 * i], biased[2 * i + 4], 0x5140);
      const uint32_t odd = __byte_perm(biased[2 * i + 1], biased[2 * i + 5], 0x5140);
      low.v[i] = __byte_perm(even, odd, 0x5410) ^ 0x80808080;
      high.v[i] = __byte_perm(even, odd, 0x7632);
    }
    reinterpret_cast<Words<2>*>(bytes(m, 0) + first)[lane()] = low;
    reinterpret_cast<Words<2>*>(bytes(m, 1) + first)[lane()] = high;
    if (lane() % (kGranule / 8) == 0) {
      terms(m)[(first + 8 * lane()) / kGranule] = {kCodeWorth * step,
                                                   -step * static_cast<float>(total)};
    }
  }

  const MatvecArgs& args_;
  std::byte* first_;
};

}  // namespace packdot::cuda
