// The scales of formats/fp4.h, a vector at a time. Each lane holds one byte.
#pragma once

#include "backends/cpu/simd.h"
#include "formats/fp4.h"

PACKDOT_SIMD_BEGIN

/// Half of each E4M3 value. The two bytes that stand for NaN give ±240.
HWY_INLINE Floats half_e4m3(Ints bytes) {
  const Ints magnitude = bytes & hn::Set(kI32, 0x7F);
  const Floats normal = hn::BitCast(kF32, hn::ShiftLeft<20>(magnitude) + hn::Set(kI32, 119 << 23));
  // A subnormal was just read as 2^-8 · (1 + m/8), and stands for 2^-7 · m/8.
  const Floats small = normal + normal - splat(0x1p-7F);
  return hn::CopySignToAbs(hn::Min(normal, small), hn::BitCast(kF32, hn::ShiftLeft<24>(bytes)));
}

/// Half of each E8M0 value. The byte that stands for NaN gives 2^127.
HWY_INLINE Floats half_e8m0(Ints bytes) {
  // The two smallest are subnormal.
  const Ints one = hn::Set(kI32, 1);
  return hn::BitCast(kF32, hn::IfThenElse(bytes > one, hn::ShiftLeft<23>(bytes - one),
                                          hn::ShiftLeft<21>(bytes + one)));
}

PACKDOT_SIMD_END
