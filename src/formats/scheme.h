// What a matrix's numbers mean, apart from where a file puts their bits. Every format unpacks to
// one of these schemes without loss, and kernels are templates over them:
//
//   weight = (scale(group) · level(code) + offset(group)) · row_scale
//
// Host and device code both include this header.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace packdot {

/// Weights that share the second-level scales of the Sub4, Sub8 and Odd4 kinds.
inline constexpr int kSuperGroup = 256;

enum class CodeKind : uint8_t {
  Linear,    ///< code - zero
  Sign,      ///< 2 · code - 1
  TableNl,   ///< kNlLevels[code]
  TableFp4,  ///< kFp4Levels[code]
  Grid,      ///< Grid::levels[code], and a codebook gives the codes of several weights at once
  E4M3,      ///< the code is a float of 8 bits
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
  Odd4,   ///< (2 · unsigned 4 bits + 1) · Grid::unit times the super-group's f16 scale
};

enum class OffsetKind : uint8_t {
  None,
  F16,
  Sub4,     ///< minus (unsigned 4 bits times the super-group's f16 offset)
  Sub8,     ///< minus (unsigned 8 bits times the super-group's f16 offset)
  ZeroU8,   ///< minus (scale times a zero point that is one of the codes)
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

/// Vector quantisation. A run of weights is one point of a codebook (grids.h), and stores its
/// index.
struct Grid {
  int width = 0;  ///< weights in a point
  int index_bits = 0;
  /// Whether each weight stores the top bit of its code, which negates its level. Otherwise that is
  /// the top bit of the index, for the whole point.
  bool signs = false;
  float unit = 1.0F;
  std::array<int8_t, 16> levels = {};

  constexpr int peak() const { return *std::ranges::max_element(levels); }
};

// clang-format off
/// Ternary weights that are shifted up or down by an eighth.
inline constexpr Grid kGrid1 = {8, 12, false, 0.125F, {-7, 1, 9, 0, -9, -1, 7}};
constexpr Grid grid2(int index_bits) { return {8, index_bits, true, 0.125F, {8, 25, 43, 0, -8, -25, -43}}; }
inline constexpr Grid kGrid3Xxs = {4, 8, true, 0.25F, {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}};
inline constexpr Grid kGrid3S = {4, 9, true, 1.0F, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
// clang-format on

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
  Grid grid = {};

  constexpr bool dense() const { return bits >= 16; }
  constexpr bool has_supers() const { return scale >= ScaleKind::Sub4; }
  constexpr bool has_grid() const { return code == CodeKind::Grid; }
  constexpr bool has_table() const { return code >= CodeKind::TableNl && code <= CodeKind::Grid; }
  constexpr const std::array<int8_t, 16>& table() const {
    return has_grid() ? grid.levels : code == CodeKind::TableNl ? kNlLevels : kFp4Levels;
  }
  /// Whether its levels can meet activations in integer dot products.
  constexpr bool has_integer_levels() const { return code < CodeKind::E4M3; }
  /// Whether Linear::activations applies.
  constexpr bool offers_activations() const { return is_zero_point(offset) && bits == 4; }
};

// clang-format off
enum class SchemeId : uint8_t {
  F32, F16, BF16,
  Sign, Int2, Int2Super, Int3Super,
  Int4, Int4Min, Int4Super, Int4ZeroF16, Int4ZeroF32, Int4FloatZero,
  Nl, NlSuper, Fp4E8, Fp4E4,
  Int5, Int5Min, Int5Super, Int6Super, Int8, Int8F32,
  W8A8,  ///< the one scheme that also fixes how activations are quantised: per row
  Grid1S, Grid1M, Grid2Xxs, Grid2Xs, Grid2S, Grid3Xxs, Grid3S,
  Affine1, Affine2, Affine4, Affine8, Int8Zero,
  Fp8, Fp8Groups,
  Fp8A8,  ///< Fp8, whose activations a device may round to E4M3 too
};

inline constexpr std::array<Scheme, 39> kSchemes = {{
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
    {"grid1_s",         CodeKind::Grid,      3,   0,  32, ScaleKind::Odd4,  OffsetKind::None, false, kGrid1},
    {"grid1_m",         CodeKind::Grid,      3,   0,  16, ScaleKind::Odd4,  OffsetKind::None, false, kGrid1},
    {"grid2_xxs",       CodeKind::Grid,      3,   0,  32, ScaleKind::Odd4,  OffsetKind::None, false, grid2(8)},
    {"grid2_xs",        CodeKind::Grid,      3,   0,  16, ScaleKind::Odd4,  OffsetKind::None, false, grid2(9)},
    {"grid2_s",         CodeKind::Grid,      3,   0,  16, ScaleKind::Odd4,  OffsetKind::None, false, grid2(10)},
    {"grid3_xxs",       CodeKind::Grid,      4,   0,  32, ScaleKind::Odd4,  OffsetKind::None, false, kGrid3Xxs},
    {"grid3_s",         CodeKind::Grid,      4,   0,  32, ScaleKind::Odd4,  OffsetKind::None, false, kGrid3S},
    {"affine1",         CodeKind::Linear,    1,   0,  32, ScaleKind::F16,   OffsetKind::F16, true},
    {"affine2",         CodeKind::Linear,    2,   0,  32, ScaleKind::F16,   OffsetKind::F16, true},
    {"affine4",         CodeKind::Linear,    4,   0,  32, ScaleKind::F16,   OffsetKind::F16, true},
    {"affine8",         CodeKind::Linear,    8,   0,  32, ScaleKind::F16,   OffsetKind::F16, true},
    {"int8_zero",       CodeKind::Linear,    8,   0,  32, ScaleKind::F16,   OffsetKind::ZeroU8, true},
    {"fp8",             CodeKind::E4M3,      8,   0,  64, ScaleKind::None,  OffsetKind::None},
    {"fp8_groups",      CodeKind::E4M3,      8,   0,  32, ScaleKind::F32,   OffsetKind::None, true},
    {"fp8_a8",          CodeKind::E4M3,      8,   0,  64, ScaleKind::None,  OffsetKind::None},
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
