// Scalar conversions between f32 and the 16-bit float types, exact on every processor.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "packdot/tensor.h"

namespace packdot {

inline constexpr float kF16Max = 65504.0F;
/// The least magnitude that rounds to infinity.
inline constexpr float kF16Overflow = 65520.0F;

/// For the KV cache, where an infinity could score -inf and vanish in the softmax.
constexpr float nan_beyond_f16(float value) {
  return value > -kF16Overflow && value < kF16Overflow ? value
                                                       : std::numeric_limits<float>::quiet_NaN();
}

inline float f16_to_f32(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7FFFU;
  uint32_t bits = (magnitude << 13) + (112U << 23);
  if (magnitude >= 0x7C00) bits |= 0x7F800000U;
  if (magnitude < 0x0400) bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | bits);
}

/// Rounds to nearest even; overflows to infinity.
inline uint16_t f32_to_f16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
  if (bits >= (143U << 23)) return sign | (bits > 0x7F800000U ? 0x7E00U : 0x7C00U);
  if (bits < (113U << 23)) {
    // Next to 0.5 the spacing of floats is that of subnormal halves, so the sum does the rounding.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + 0.5F) & 0x7FFU);
  }
  return sign | ((bits - (112U << 23) + 0xFFFU + ((bits >> 13) & 1U)) >> 13);
}

inline float bf16_to_f32(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16); }

/// Rounds to nearest even.
inline uint16_t f32_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return (bits >> 16) | 0x40U;
  return (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
}

template <class T>
T load_unaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store_unaligned(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

/// Element `index` of an array of a float type.
inline float load_float(const std::byte* array, DType type, int64_t index) {
  if (type == DType::F32) return load_unaligned<float>(array + 4 * index);
  const auto half = load_unaligned<uint16_t>(array + 2 * index);
  return type == DType::F16 ? f16_to_f32(half) : bf16_to_f32(half);
}

inline void store_float(std::byte* array, DType type, int64_t index, float value) {
  if (type == DType::F32) {
    store_unaligned(array + 4 * index, value);
  } else if (type == DType::F16) {
    store_unaligned(array + 2 * index, f32_to_f16(value));
  } else {
    store_unaligned(array + 2 * index, f32_to_bf16(value));
  }
}

}  // namespace packdot
