// What a matrix's numbers mean, apart from where a file puts their bits. Every format unpacks to
// one of these schemes without loss, and kernels are templates over them:
//
//   weight = (scale(group) · level(code) + offset(group)) · row_scale
//
// Host and device code both include this header.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace packdot {

/// Weights that share the second-level scales of the Sub4 and Sub8 kinds.
inline constexpr int kSuperGroup = 256;

enum class CodeKind : uint8_t {
  Linear,    ///< code - zero
  Sign,      ///< 2 · code - 1
  TableNl,   ///< kNlLevels[code]
  TableFp4,  ///< kFp4Levels[code]
  F32,       ///< the dense kinds: a code is the value
  F16,
  BF16,
};

enum class ScaleKind : uint8_t {
  None,  ///< 1
  F16,
  F32,
  E8M0,   ///< 2^(byte - 128): halved, because kFp4Levels is doubled
  UE4M3,  ///< unsigned E4M3, also halved; 0x7F is zero
  Sub4,   ///< unsigned 4 bits times the super-group's f16 scale
  Sub8,   ///< signed 8 bits times the super-group's f16 scale
};

enum class OffsetKind : uint8_t {
  None,
  F16,
  Sub4,     ///< minus (unsigned 4 bits times the super-group's f16 offset)
  Sub8,     ///< minus (unsigned 8 bits times the super-group's f16 offset)
  ZeroU8,   ///< minus (scale times a zero point from 0 to 15)
  ZeroF32,  ///< minus (scale times an f32 zero point)
};

constexpr bool is_zero_point(OffsetKind kind) {
  return kind == OffsetKind::ZeroU8 || kind == OffsetKind::ZeroF32;
}

inline constexpr std::array<int8_t, 16> kNlLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                     1,    13,   25,  38,  53,  69,  89,  113};
/// Twice the E2M1 values, which makes them integers.
inline constexpr std::array<int8_t, 16> kFp4Levels = {0, 1,  2,  3,  4,  6,  8,  12,
                                                      0, -1, -2, -3, -4, -6, -8, -12};

struct Scheme {
  const char* name;
  CodeKind code;
  int bits;
  int zero;
  /// The smallest group. Layout::group is this times a power of two; it is exactly this unless
  /// `variable_group` is set.
  int granule;
  ScaleKind scale;
  OffsetKind offset;
  bool variable_group = false;

  constexpr bool dense() const { return bits >= 16; }
  constexpr bool has_supers() const { return scale == ScaleKind::Sub4 || scale == ScaleKind::Sub8; }
};

// clang-format off
enum class SchemeId : uint8_t {
  F32, F16, BF16,
  Sign, Int2, Int2Super, Int3Super,
  Int4, Int4Min, Int4Super, Int4ZeroF16, Int4ZeroF32, Int4FloatZero,
  Nl, NlSuper, Fp4E8, Fp4E4,
  Int5, Int5Min, Int5Super, Int6Super, Int8, Int8F32,
  W8A8,  ///< the one scheme that also fixes how activations are quantised: per row
};

inline constexpr std::array<Scheme, 24> kSchemes = {{
    // name             code              bits zero granule scale          offset
    {"f32",             CodeKind::F32,      32,   0,  64, ScaleKind::None,  OffsetKind::None},
    {"f16",             CodeKind::F16,      16,   0,  64, ScaleKind::None,  OffsetKind::None},
    {"bf16",            CodeKind::BF16,     16,   0,  64, ScaleKind::None,  OffsetKind::None},
    {"sign",            CodeKind::Sign,      1,   0, 128, ScaleKind::F16,   OffsetKind::None},
    {"int2",            CodeKind::Linear,    2,   1,  64, ScaleKind::F16,   OffsetKind::None, true},
    {"int2_super",      CodeKind::Linear,    2,   0,  16, ScaleKind::Sub4,  OffsetKind::Sub4},
    {"int3_super",      CodeKind::Linear,    3,   4,  16, ScaleKind::Sub8,  OffsetKind::None},
    {"int4",            CodeKind::Linear,    4,   8,  32, ScaleKind::F16,   OffsetKind::None},
    {"int4_min",        CodeKind::Linear,    4,   0,  32, ScaleKind::F16,   OffsetKind::F16},
    {"int4_super",      CodeKind::Linear,    4,   0,  32, ScaleKind::Sub8,  OffsetKind::Sub8},
    {"int4_zero_f16",   CodeKind::Linear,    4,   0,  16, ScaleKind::F16,   OffsetKind::ZeroU8, true},
    {"int4_zero_f32",   CodeKind::Linear,    4,   0,  16, ScaleKind::F32,   OffsetKind::ZeroU8, true},
    {"int4_float_zero", CodeKind::Linear,    4,   0,  16, ScaleKind::F32,   OffsetKind::ZeroF32, true},
    {"nl",              CodeKind::TableNl,   4,   0,  32, ScaleKind::F16,   OffsetKind::None},
    {"nl_super",        CodeKind::TableNl,   4,   0,  32, ScaleKind::Sub8,  OffsetKind::None},
    {"fp4_e8",          CodeKind::TableFp4,  4,   0,  32, ScaleKind::E8M0,  OffsetKind::None},
    {"fp4_e4",          CodeKind::TableFp4,  4,   0,  16, ScaleKind::UE4M3, OffsetKind::None},
    {"int5",            CodeKind::Linear,    5,  16,  32, ScaleKind::F16,   OffsetKind::None},
    {"int5_min",        CodeKind::Linear,    5,   0,  32, ScaleKind::F16,   OffsetKind::F16},
    {"int5_super",      CodeKind::Linear,    5,   0,  32, ScaleKind::Sub8,  OffsetKind::Sub8},
    {"int6_super",      CodeKind::Linear,    6,  32,  16, ScaleKind::Sub8,  OffsetKind::None},
    {"int8",            CodeKind::Linear,    8, 128,  32, ScaleKind::F16,   OffsetKind::None},
    {"int8_f32",        CodeKind::Linear,    8, 128, 256, ScaleKind::F32,   OffsetKind::None},
    {"w8a8",            CodeKind::Linear,    8, 128,  64, ScaleKind::None,  OffsetKind::None},
}};
// clang-format on

constexpr const Scheme& scheme_of(SchemeId id) { return kSchemes[static_cast<size_t>(id)]; }

/// Matrices with equal layouts can be stacked and served by one kernel.
struct Layout {
  SchemeId scheme;
  int group;  ///< weights that share a scale

  bool operator==(const Layout&) const = default;
};

}  // namespace packdot
