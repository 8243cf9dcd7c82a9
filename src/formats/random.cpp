// Random matrices: uniform codes and sub-scales, under scales of either sign and varied size.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/math.h"
#include "formats/codec.h"
#include "formats/fp4.h"
#include "formats/grids.h"
#include "formats/quantizers.h"
#include "formats/scales.h"

namespace packdot {
namespace {

constexpr float kDeviation = 0.02F;

/// SplitMix64.
class Random {
 public:
  Random(uint64_t seed, uint64_t stream) : state_(mix(mix(seed) + stream)) {}

  uint64_t next() { return mix(state_ += 0x9E3779B97F4A7C15); }

  /// Fills bytes, a multiple of 64 of them, with numbers of `bits` bits.
  void fill(std::span<uint8_t> bytes, int bits) {
    const uint64_t mask = 0x0101010101010101U * ((1U << bits) - 1);
    const int uses = 8 / bits;
    for (size_t at = 0; at < bytes.size();) {
      uint64_t word = next();
      for (int use = 0; use < uses; ++use, at += 8, word >>= bits) {
        store_unaligned(&bytes[at], word & mask);
      }
    }
  }

 private:
  static uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  uint64_t state_;
};

/// Of `count` equally likely values.
struct Moments {
  float mean = 0.0F;
  float variance = 0.0F;

  Moments(int count, auto value_of) {
    float squares = 0.0F;
    for (int i = 0; i < count; ++i) {
      const auto value = static_cast<float>(value_of(i));
      mean += value / static_cast<float>(count);
      squares += value * value / static_cast<float>(count);
    }
    variance = squares - mean * mean;
  }

  float square() const { return variance + mean * mean; }
};

/// Keeps E4M3 codes below 2 in magnitude, and so from NaN.
constexpr uint8_t kSmallE4m3 = 0xBF;
/// So many of the smallest magnitudes have the right deviation with no scale.
constexpr int kUnscaledE4m3 = 20;

Moments moments_of_levels(SchemeId id) {
  const Scheme& scheme = scheme_of(id);
  if (scheme.code == CodeKind::E4M3)
    return {256, [](int code) { return e4m3_value(static_cast<std::byte>(code & kSmallE4m3)); }};
  if (!scheme.has_grid())
    return {1 << scheme.bits, [&](int code) { return level_of(scheme, code); }};
  return {static_cast<int>(points_of(id).size()), [&](int index) {
            return scheme.grid.unit * static_cast<float>(level_of(scheme, grid_code(id, index, 0)));
          }};
}

/// Draws the rows of a layout that is not dense.
class RandomRows {
 public:
  explicit RandomRows(Layout layout) : scheme_(scheme_of(layout.scheme)) {
    const Moments level = moments_of_levels(layout.scheme);
    float square = scheme_.offset == OffsetKind::None ? level.square() : level.variance;
    if (is_zero_point(scheme_.offset)) square *= 2.0F;
    if (scheme_.has_supers()) {
      const int extreme = extreme_sub_scale(layout.scheme);
      lowest_sub_ = std::min(extreme, 0);
      sub_mask_ = extreme < 0 ? -2 * extreme - 1 : extreme;
      const Moments sub(sub_mask_ + 1,
                        [&](int i) { return scheme_.has_grid() ? 2 * i + 1 : lowest_sub_ + i; });
      square *= sub.square();
      if (scheme_.offset != OffsetKind::None)
        square += 2.0F * sub.variance * level.mean * level.mean;
    }
    mix_palette(kDeviation / std::sqrt(square), level.mean);
  }

  void draw(Random random, int64_t groups, UnpackedRow& out) const {
    random.fill(out.codes, scheme_.has_grid() ? 1 : scheme_.bits);
    for (uint16_t& index : out.indices) index = random.next() >> (64 - scheme_.grid.index_bits);
    if (scheme_.code == CodeKind::E4M3) {
      const bool scaled = scheme_.scale != ScaleKind::None;
      for (uint8_t& code : out.codes)
        code = scaled ? code & kSmallE4m3 : (code & 0x80) | code % kUnscaledE4m3;
      if (!scaled) return;
    }
    if (scheme_.scale == ScaleKind::None) {
      out.row_scale = std::abs(std::bit_cast<float>(pick(random.next()).scale));
      std::ranges::replace(out.codes, 0, 128);  // W8A8 has no level -128
    } else if (scheme_.has_supers()) {
      for (int64_t g = 0; g < groups; ++g) {
        const uint64_t word = random.next();
        out.scales[g] = static_cast<uint8_t>(lowest_sub_ + (word & sub_mask_));
        out.offsets[g] = (word >> 8) & sub_mask_;
      }
      for (size_t i = 0; i < out.super_scales.size(); ++i) {
        const Entry entry = pick(random.next());
        out.super_scales[i] = entry.scale;
        out.super_offsets[i] = entry.offset;
      }
    } else {
      for (int64_t g = 0; g < groups; ++g) {
        const uint64_t word = random.next();
        out.scales[g] = pick(word).scale;
        out.offsets[g] =
            is_zero_point(scheme_.offset) ? word >> (64 - scheme_.bits) : pick(word).offset;
      }
    }
  }

 private:
  struct Entry {
    uint32_t scale;
    uint16_t offset;
  };

  /// Converting floats is slow, so every outermost scale is one of a palette. Its offset centres
  /// the levels on zero; where there is none, the two signs do.
  void mix_palette(float typical, float mean_level) {
    const ScaleKind kind = scheme_.has_supers() ? ScaleKind::F16 : scheme_.scale;
    const bool has_sign = kind != ScaleKind::E8M0 && kind != ScaleKind::UE4M3;
    if (kind == ScaleKind::E8M0) typical *= std::numbers::sqrt2_v<float>;  // it is rounded down
    for (size_t i = 0; i < palette_.size(); ++i) {
      // Three octaves, with a root mean square of 1.
      const float size = std::exp2(3.0F * static_cast<float>(i) / kPaletteSize) * 0.257F;
      const float scale = typical * (has_sign && i % 2 == 1 ? -size : size);
      const float offset = scheme_.has_supers() ? scale * mean_level : -scale * mean_level;
      palette_[i] = {scale_bits(kind, scale), f32_to_f16(offset)};
    }
  }

  Entry pick(uint64_t word) const { return palette_[word % kPaletteSize]; }

  static constexpr size_t kPaletteSize = 256;
  Scheme scheme_;
  int lowest_sub_ = 0;
  int sub_mask_ = 0;
  std::array<Entry, kPaletteSize> palette_{};
};

/// Random signs, with magnitudes from 2^-7 to 2^-5.
void draw_dense(DType type, Random random, UnpackedRow& out) {
  const int fraction = type == DType::F32 ? 23 : type == DType::F16 ? 10 : 7;
  const uint64_t lowest_exponent = (type == DType::F16 ? 15 : 127) - 7;
  const uint64_t each = type == DType::F32 ? 0x0000000100000001 : 0x0001000100010001;
  const uint64_t sign = uint64_t{1} << (8 * size_of(type) - 1);
  const uint64_t mask = each * (sign | ((uint64_t{2} << fraction) - 1));
  const uint64_t base = each * (lowest_exponent << fraction);
  const std::span<uint8_t> bytes = out.codes;
  for (size_t at = 0; at < bytes.size(); at += 8) {
    store_unaligned(&bytes[at], (random.next() & mask) + base);
  }
}

}  // namespace

PackedMatrix random_matrix(Format format, int64_t rows, int64_t cols, uint64_t seed,
                           const QuantizeOptions& options) {
  const PackedMatrix like = new_matrix(format, rows, cols, options.group);
  return build_matrix(like, options.threads, [&](Layout layout) -> RowMaker {
    if (const Scheme& scheme = scheme_of(layout.scheme); scheme.dense()) {
      return [seed, type = dense_type(scheme)](int64_t row, UnpackedRow& out) {
        draw_dense(type, Random(seed, row), out);
      };
    }
    return [seed, groups = ceil_div(cols, layout.group), source = RandomRows(layout)](
               int64_t row, UnpackedRow& out) { source.draw(Random(seed, row), groups, out); };
  });
}

}  // namespace packdot
