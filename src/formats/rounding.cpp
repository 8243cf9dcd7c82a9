// The quantisers that follow a fixed rule. The order of their operations decides the bytes.
#include <cstring>

#include "formats/fp4.h"
#include "formats/quantizers.h"
#include "formats/scales.h"

namespace packdot {
namespace {

/// One group of a row, and where its results go.
struct Group {
  std::span<const float> values;
  uint8_t* codes;
  uint32_t& scale;
  uint32_t& offset;

  void set_codes(auto code_of) const {
    std::ranges::transform(values, codes,
                           [=](float x) { return static_cast<uint8_t>(code_of(x)); });
  }
};

void for_each_group(Layout layout, std::span<const float> values, UnpackedRow& out, auto body) {
  for (size_t g = 0, at = 0; at < values.size(); ++g, at += layout.group) {
    body(Group{values.subspan(at, layout.group), &out.codes[at], out.scales[g], out.offsets[g]});
  }
}

/// Ties go away from zero. Adding a whole half would also carry the float just below one half.
int round_away(float value) {
  return static_cast<int>(value + std::copysign(0x1.fffffep-2F, value));
}

int top_code(Layout layout) { return (1 << scheme_of(layout.scheme).bits) - 1; }

uint32_t ue4m3_bits(float scale) {
  const float value = 2.0F * scale;
  if (value < 0x1p-6F) return std::min(7, round_away(value * 0x1p9F));
  const uint32_t byte = ((std::bit_cast<uint32_t>(value) + (1U << 19)) >> 20) - (120U << 3);
  return byte < 0x78 ? byte : 0x7E;
}

uint32_t e8m0_bits(float value, int exponent_bias) {
  return static_cast<uint32_t>(std::max(0.0F, std::floor(std::log2(value)) + exponent_bias));
}

/// Picks the lowest code with the least error. It has no branch, so that it is vectorised.
void set_fp4_codes(const Group& group, float scale) {
  group.set_codes([=](float x) {
    float least = std::abs(x);
    int best = 0;
    // A level of the other sign never beats zero, so only the magnitudes compete.
#pragma GCC unroll 7
    for (int code = 1; code < 8; ++code) {
      const float error = std::abs(static_cast<float>(kFp4Levels[code]) * scale - std::abs(x));
      best = std::max(best, error < least ? code : 0);
      least = error < least ? error : least;
    }
    return best + (x < 0.0F ? 8 : 0) * std::min(best, 1);
  });
}

}  // namespace

uint32_t scale_bits(ScaleKind kind, float value) {
  switch (kind) {
    case ScaleKind::F16: return checked_f16(value);
    case ScaleKind::E8M0: return e8m0_bits(value, 128);
    case ScaleKind::UE4M3: return ue4m3_bits(value);
    default: return std::bit_cast<uint32_t>(value);
  }
}

void round_dense(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const DType type = dense_type(scheme_of(layout.scheme));
  uint8_t* codes = out.codes.data();
  const auto convert = [&](auto narrow, auto widen) {
    const float most = largest_magnitude(values);
    check(std::isfinite(widen(narrow(most))), "the weights are too large: {} does not fit in {}",
          most, name_of(type));
    for (size_t i = 0; i < values.size(); ++i) store_unaligned(codes + 2 * i, narrow(values[i]));
  };
  if (type == DType::F32) {
    std::memcpy(codes, values.data(), values.size_bytes());
  } else if (type == DType::F16) {
    convert([](float value) { return f32_to_f16(value); }, f16_to_f32);
  } else {
    convert([](float value) { return f32_to_bf16(value); }, bf16_to_f32);
  }
}

/// The peak takes the most negative level.
void round_centered(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const auto zero = static_cast<float>(scheme_of(layout.scheme).zero);
  const int top = top_code(layout);
  for_each_group(layout, values, out, [=](const Group& group) {
    const float scale = peak_of(group.values) / -zero;
    const float inverse = reciprocal(scale);
    group.scale = checked_f16(scale);
    group.set_codes(
        [=](float x) { return std::min(top, static_cast<int>(x * inverse + (zero + 0.5F))); });
  });
}

void round_min_max(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const int top = top_code(layout);
  for_each_group(layout, values, out, [=](const Group& group) {
    const Range range = range_of(group.values);
    const float scale = (range.high - range.low) / static_cast<float>(top);
    const float inverse = reciprocal(scale);
    group.scale = checked_f16(scale);
    group.offset = checked_f16(range.low);
    group.set_codes([=](float x) {
      // NOLINTNEXTLINE(bugprone-incorrect-roundings): ggml's bytes come from this very rounding
      return std::min(top, static_cast<int>((x - range.low) * inverse + 0.5F));
    });
  });
}

/// The levels span the values and zero, which stays exact.
void round_zero_point(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const int top = top_code(layout);
  for_each_group(layout, values, out, [=](const Group& group) {
    const Range range = range_of(group.values);
    const float low = std::min(range.low, 0.0F);
    group.scale = checked_f16((std::max(range.high, 0.0F) - low) / static_cast<float>(top));
    const float inverse = reciprocal(f16_to_f32(group.scale));
    const int zero = std::min(top, round_away(-low * inverse));
    group.offset = zero;
    group.set_codes([=](float x) { return std::clamp(round_away(x * inverse) + zero, 0, top); });
  });
}

/// The largest magnitude takes level ±127, or ±1 in a ternary format.
void round_symmetric(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const int zero = scheme_of(layout.scheme).zero;
  const auto reach = static_cast<float>(std::min(zero, 127));
  for_each_group(layout, values, out, [=](const Group& group) {
    const float scale = largest_magnitude(group.values) / reach;
    const float inverse = reciprocal(scale);
    group.scale = checked_f16(scale);
    group.set_codes([=](float x) { return round_away(x * inverse) + zero; });
  });
}

void round_q8_k(Layout layout, std::span<const float> values, UnpackedRow& out) {
  for_each_group(layout, values, out, [](const Group& group) {
    float gain = -127.0F / peak_of(group.values);
    if (!std::isfinite(gain)) gain = 0.0F;
    group.scale = std::bit_cast<uint32_t>(reciprocal(gain));
    group.set_codes([=](float x) { return static_cast<int>(round_even(gain * x)) + 128; });
  });
}

void round_sign(Layout layout, std::span<const float> values, UnpackedRow& out) {
  for_each_group(layout, values, out, [=](const Group& group) {
    float sum = 0.0F;
    for (const float x : group.values) sum += std::abs(x);
    group.scale = checked_f16(sum / static_cast<float>(layout.group));
    group.set_codes([](float x) { return x >= 0.0F; });
  });
}

void round_fp4(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const ScaleKind kind = scheme_of(layout.scheme).scale;
  for_each_group(layout, values, out, [=](const Group& group) {
    const float most = largest_magnitude(group.values);
    group.scale = kind == ScaleKind::E8M0 ? e8m0_bits(most, 125) : ue4m3_bits(most / 12.0F);
    set_fp4_codes(group, scale_value(kind, group.scale, 0.0F));
  });
}

void round_e4m3(Layout /*layout*/, std::span<const float> values, UnpackedRow& out) {
  std::ranges::transform(values, out.codes.begin(), [](float x) {
    return static_cast<uint8_t>(e4m3_code(std::abs(x)) | std::bit_cast<uint32_t>(x) >> 31 << 7);
  });
}

void round_rows(Layout /*layout*/, std::span<const float> values, UnpackedRow& out) {
  float scale = largest_magnitude(values) / 127.0F;
  if (scale == 0.0F) scale = 1.0F;
  out.row_scale = scale;
  std::ranges::transform(values, out.codes.begin(), [=](float x) {
    return static_cast<uint8_t>(std::clamp(round_away(x / scale), -127, 127) + 128);
  });
}

}  // namespace packdot
