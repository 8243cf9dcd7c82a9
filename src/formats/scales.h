// The values of an unpacked row's codes, scales and offsets, for host code.
#pragma once

#include <bit>
#include <cstdint>

#include "core/floats.h"
#include "formats/scheme.h"

namespace packdot {

/// The integer that a code of a scheme with integer levels stands for.
constexpr int level_of(const Scheme& scheme, uint8_t code) {
  switch (scheme.code) {
    case CodeKind::Sign: return 2 * code - 1;
    case CodeKind::TableNl: return kNlLevels[code];
    case CodeKind::TableFp4: return kFp4Levels[code];
    case CodeKind::Grid: return scheme.grid.levels[code];
    default: return code - scheme.zero;
  }
}

/// The element type of a dense scheme.
constexpr DType dense_type(const Scheme& scheme) {
  if (scheme.code == CodeKind::F32) return DType::F32;
  return scheme.code == CodeKind::F16 ? DType::F16 : DType::BF16;
}

constexpr float e8m0_scale(uint32_t byte) {
  return std::bit_cast<float>(byte < 2 ? 0x00200000U << byte : (byte - 1) << 23);
}

constexpr float ue4m3_scale(uint32_t byte) {
  if (byte == 0x7F) return 0.0F;
  const uint32_t magnitude = byte & 0x7FU;
  if (magnitude < 8) return static_cast<float>(magnitude) * 0x1p-10F;
  return std::bit_cast<float>((magnitude << 20) + (119U << 23));
}

/// A group's scale. `super` is its super-group's scale, which only the Sub kinds use, and
/// Odd4, for which it includes Grid::unit.
inline float scale_value(ScaleKind kind, uint32_t bits, float super) {
  switch (kind) {
    case ScaleKind::None: break;
    case ScaleKind::F16: return f16_to_f32(bits);
    case ScaleKind::F32: return std::bit_cast<float>(bits);
    case ScaleKind::E8M0: return e8m0_scale(bits);
    case ScaleKind::UE4M3: return ue4m3_scale(bits);
    case ScaleKind::Sub4:
    case ScaleKind::Sub8: return super * static_cast<float>(static_cast<int8_t>(bits));
    case ScaleKind::Odd4: return super * static_cast<float>(2 * bits + 1);
  }
  return 1.0F;
}

/// A group's zero point; 0 for the kinds that have none.
inline float zero_point(OffsetKind kind, uint32_t bits) {
  if (kind == OffsetKind::ZeroF32) return std::bit_cast<float>(bits);
  return kind == OffsetKind::ZeroU8 ? static_cast<float>(bits) : 0.0F;
}

/// What is added to scale · level in a group with that `scale`. `super` is its super-group's
/// offset, which only the Sub kinds use.
inline float offset_value(OffsetKind kind, uint32_t bits, float super, float scale) {
  switch (kind) {
    case OffsetKind::None: break;
    case OffsetKind::F16: return f16_to_f32(bits);
    case OffsetKind::Sub4:
    case OffsetKind::Sub8: return -(super * static_cast<float>(bits));
    case OffsetKind::ZeroU8:
    case OffsetKind::ZeroF32: return -(scale * zero_point(kind, bits));
  }
  return 0.0F;
}

}  // namespace packdot
