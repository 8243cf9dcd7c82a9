// Highway, set up for the one target that this unit is compiled for, and float helpers on top.
//
// Code between PACKDOT_SIMD_BEGIN and PACKDOT_SIMD_END may use the target's instructions, and lies
// in the target's own namespace. Include other headers before it, never inside.
#pragma once

#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLE_PCLMUL_AES
#if defined(PACKDOT_AVX512)
#define HWY_BASELINE_TARGETS HWY_AVX3
#elif defined(PACKDOT_AVX2)
#define HWY_BASELINE_TARGETS HWY_AVX2
#else
// The layout of weights needs a vector length that is known when compiling.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
// Otherwise Highway marks its Arm functions as needing AES, and g++ cannot inline them into the
// constructors that it generates.
#define TOOLCHAIN_MISS_SYS_AUXV_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"
#include "backends/cpu/team.h"
#include "core/floats.h"
#include "ops/activation.h"
#include "packdot/tensor.h"

// The pragmas come last in these macros, since g++ 14 drops whatever follows them there.
#if defined(PACKDOT_AVX512)
#define PACKDOT_SIMD_PUSH HWY_PUSH_ATTRIBUTES(HWY_TARGET_STR ",avx512vnni")
#define PACKDOT_SIMD_POP HWY_POP_ATTRIBUTES
#elif defined(PACKDOT_I8MM) && defined(__clang__)
#define PACKDOT_SIMD_PUSH HWY_PUSH_ATTRIBUTES("dotprod,i8mm")
#define PACKDOT_SIMD_POP HWY_POP_ATTRIBUTES
#elif defined(PACKDOT_I8MM) && defined(__ARM_FEATURE_DOTPROD)
#define PACKDOT_SIMD_PUSH HWY_PUSH_ATTRIBUTES("+i8mm")
#define PACKDOT_SIMD_POP HWY_POP_ATTRIBUTES
#elif defined(PACKDOT_I8MM)
#define PACKDOT_SIMD_PUSH HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod+i8mm")
#define PACKDOT_SIMD_POP HWY_POP_ATTRIBUTES
#elif defined(PACKDOT_NEON) && defined(__clang__)
#define PACKDOT_SIMD_PUSH HWY_PUSH_ATTRIBUTES("dotprod")
#define PACKDOT_SIMD_POP HWY_POP_ATTRIBUTES
#elif defined(PACKDOT_NEON) && !defined(__ARM_FEATURE_DOTPROD)
#define PACKDOT_SIMD_PUSH HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod")
#define PACKDOT_SIMD_POP HWY_POP_ATTRIBUTES
#elif defined(HWY_TARGET_STR)
#define PACKDOT_SIMD_PUSH HWY_PUSH_ATTRIBUTES(HWY_TARGET_STR)
#define PACKDOT_SIMD_POP HWY_POP_ATTRIBUTES
#else
#define PACKDOT_SIMD_PUSH
#define PACKDOT_SIMD_POP
#endif
#define PACKDOT_SIMD_BEGIN                 \
  namespace packdot::cpu::PACKDOT_TARGET { \
  PACKDOT_SIMD_PUSH
#define PACKDOT_SIMD_END \
  }                      \
  PACKDOT_SIMD_POP

/// For loops whose indices must become constants, such as those over arrays of registers.
#if HWY_IS_ASAN || HWY_IS_TSAN  // unrolling their checks takes the compiler ten times as long
#define PACKDOT_UNROLL
#else
#define PACKDOT_UNROLL _Pragma("GCC unroll 32")
#endif

PACKDOT_SIMD_BEGIN

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

/// As many lanes as Floats, of a narrower type.
template <class T>
using Narrow = hn::Rebind<T, hn::ScalableTag<float>>;

inline constexpr int kLanes = HWY_LANES(float);
inline constexpr int kTileRows = kPanels * kLanes;
inline constexpr int kRegisters = kLanes == 16 ? 32 : 16;

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kF32, to); }
HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(kF32, values)); }
HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(kF32, values)); }

/// Asks for the `bytes` that a sequential reader, now at `from`, will soon need.
HWY_INLINE void prefetch_ahead(const std::byte* from, int bytes, uintptr_t distance = 768) {
  PACKDOT_UNROLL
  for (int line = 0; line < bytes; line += kCacheLine) {
    __builtin_prefetch(
        reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + distance + line));
  }
}

/// A vector of unsigned or signed integers, widened to 32 bits.
template <class T>
HWY_INLINE Ints load_ints(const std::byte* from) {
  return hn::PromoteTo(kI32, hn::LoadU(Narrow<T>(), reinterpret_cast<const T*>(from)));
}

/// Highway's emulated f16 conversions lose infinities and NaN, and do not round to nearest.
inline constexpr bool kNativeF16 =
    HWY_TARGET <= HWY_AVX2 ||
    (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128);

HWY_NOINLINE inline Floats load_by_lane(const std::byte* from, DType type, int64_t count,
                                        float padding) {
  float values[kLanes];
  for (int i = 0; i < kLanes; ++i) values[i] = i < count ? load_float(from, type, i) : padding;
  return load(values);
}

HWY_NOINLINE inline void store_by_lane(Floats values, std::byte* to, DType type, int64_t count) {
  float lanes[kLanes];
  store(values, lanes);
  for (int i = 0; i < kLanes && i < count; ++i) store_float(to, type, i, lanes[i]);
}

HWY_INLINE Floats load(const std::byte* from, DType type) {
  if (type == DType::F32) return load(reinterpret_cast<const float*>(from));
  if (type == DType::BF16) return hn::BitCast(kF32, hn::ShiftLeft<16>(load_ints<uint16_t>(from)));
  if constexpr (!kNativeF16) {
    float values[kLanes];
    for (int i = 0; i < kLanes; ++i) values[i] = load_float(from, DType::F16, i);
    return load(values);
  }
  const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
  return hn::PromoteTo(kF32, hn::LoadU(Narrow<hwy::float16_t>(), halves));
}

/// Rounds as store_float does.
HWY_INLINE void store(Floats values, std::byte* to, DType type) {
  if (type == DType::F32) {
    store(values, reinterpret_cast<float*>(to));
  } else if (type == DType::BF16) {
    const Words bits = hn::BitCast(kU32, values);
    const Words odd = hn::ShiftRight<16>(bits) & hn::Set(kU32, 1);
    const Words rounded =
        hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(values)), bits | hn::Set(kU32, 1 << 22),
                       bits + odd + hn::Set(kU32, 0x7FFF));
    const Narrow<uint16_t> u16;
    hn::StoreU(hn::DemoteTo(u16, hn::BitCast(kI32, hn::ShiftRight<16>(rounded))), u16,
               reinterpret_cast<uint16_t*>(to));
  } else if (kNativeF16) {
    const Narrow<hwy::float16_t> f16;
    hn::StoreU(hn::DemoteTo(f16, values), f16, reinterpret_cast<hwy::float16_t*>(to));
  } else {
    store_by_lane(values, to, type, kLanes);
  }
}

/// Elements of any float type, read and written a vector at a time, and never past their end.
struct Row {
  std::byte* data;
  DType type;
  int64_t size;

  HWY_INLINE Row slice(int64_t first, int64_t count) const { return {at(first), type, count}; }

  HWY_INLINE Floats get(int64_t index, float padding = 0) const {
    if (HWY_LIKELY(index + kLanes <= size)) return load(at(index), type);
    return load_by_lane(at(index), type, size - index, padding);
  }

  HWY_INLINE void set(int64_t index, Floats values) const {
    if (HWY_LIKELY(index + kLanes <= size)) return store(values, at(index), type);
    store_by_lane(values, at(index), type, size - index);
  }

  HWY_INLINE std::byte* at(int64_t index) const {
    return data + index * (type == DType::F32 ? 4 : 2);
  }
};

HWY_INLINE Row row_of(const Tensor& tensor, int64_t index) {
  return {tensor.row(index), tensor.type, tensor.cols};
}

HWY_INLINE Row row_of(float* values, int64_t size) {
  return {reinterpret_cast<std::byte*>(values), DType::F32, size};
}

/// e^x for x ≤ 0, to within 2^-22 of its value, and 0 where that is no normal number.
HWY_INLINE Floats exp_nonpositive(Floats x) {
  // Adding 1.5 · 2^23 rounds to an integer n, and leaves n + 127 in the low bits.
  const Floats rounder = splat(0x1.8p23F + 127);
  const Floats biased = hn::MulAdd(x, splat(1.44269504F), rounder);
  const Floats n = biased - rounder;
  // ln 2 is split so that its product with n is exact even without FMA.
  const Floats r = hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), x));
  Floats series = splat(1.0F / 5040);
  PACKDOT_UNROLL
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, splat(term));
  }
  const Floats power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, biased)));
  return hn::IfThenZeroElse(x < splat(-87.0F), series * power);
}

HWY_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Floats one = splat(1);
  const Floats small = exp_nonpositive(hn::Neg(hn::Abs(gate)));
  return x * hn::IfThenElse(gate < splat(0), small, one) / (one + small);
}

HWY_INLINE Floats swiglu(Floats gate, Floats up) { return times_sigmoid(gate, gate) * up; }

/// Comparisons, unlike Min and Max, pass NaN on.
HWY_INLINE Floats activate(const ActivationTerms& terms, Floats gate, Floats up) {
  const Floats limit = splat(terms.limit);
  gate = hn::IfThenElse(gate > limit, limit, gate);
  up = hn::IfThenElse(hn::Abs(up) > limit, hn::CopySignToAbs(limit, up), up);
  const Floats slope = hn::MulAdd(splat(terms.cubic) * gate, gate, splat(terms.linear));
  return times_sigmoid(gate, gate * slope) * (up + splat(terms.shift));
}

PACKDOT_SIMD_END
