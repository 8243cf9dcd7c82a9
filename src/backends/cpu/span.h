// The weights of one tile over one span of activations, as the integer kernels read them: straight
// from the layout, or unpacked beforehand. Both kinds offer, for each panel of the tile,
//
//   codes(panel, step, quad)  a quad of unsigned levels, counted from the start of a step
//   factor(panel, group)      the integer scale of a group, where the scheme has super-groups
//   scale(panel)              the f32 scale of the span
//   offset(panel, group)      what to subtract from each weight of a group
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/dot.h"
#include "backends/cpu/layout.h"
#include "backends/cpu/quantize.h"

PACKDOT_SIMD_BEGIN

/// How the integer kernels cut up a row: spans share an activation scale, and consist of steps,
/// which are unrolled, and those of runs, which Dot can sum without widening.
template <SchemeId kId>
struct Integer {
  static constexpr Scheme kScheme = scheme_of(kId);

  /// Levels plus kZero are unsigned, as dot instructions want them.
  static constexpr int kZero = kScheme.code == CodeKind::Sign       ? 1
                               : kScheme.code == CodeKind::TableFp4 ? 12
                               : kScheme.code == CodeKind::TableNl  ? 128
                                                                    : kScheme.zero;
  /// The largest magnitude of a level.
  static constexpr int kPeak =
      kScheme.code == CodeKind::Linear ? std::max(kZero, (1 << kScheme.bits) - 1 - kZero) : kZero;
  static constexpr bool kWide = kZero + kPeak > 127;
  using Dots = Dot<kWide>;

  static constexpr bool kOffsets = kScheme.offset != OffsetKind::None;
  static constexpr bool kExact = kId == SchemeId::W8A8;
  static_assert(kOffsets == (kZero == 0), "activations carry either biases or sums");

  static constexpr int kGroup = kScheme.granule;
  static constexpr int kSpan = kScheme.has_supers() ? kSuperGroup : kGroup;
  static constexpr int kRun = std::min(kGroup, Dots::longest_run(kPeak));
  static constexpr int kStep = std::max(kRun, std::min(kChunk, kSpan));
  static constexpr int kGroups = kSpan / kGroup;

  static constexpr Quantization kInput = {.span = kSpan,
                                          .part = kOffsets ? kGroup : kRun,
                                          .zero = kZero,
                                          .wide = kWide,
                                          .sums = kOffsets,
                                          .per_row = kExact};
};

constexpr std::array<uint8_t, 16> raised(const std::array<int8_t, 16>& levels, int zero) {
  std::array<uint8_t, 16> table{};
  for (size_t i = 0; i < table.size(); ++i) table[i] = levels[i] + zero;
  return table;
}

template <SchemeId kId>
class PackedSpan {
  using Traits = Integer<kId>;
  static constexpr Scheme kScheme = Traits::kScheme;
  static constexpr BlockFields kFields{kScheme};
  static constexpr int kCodeBytes = Traits::kSpan * kScheme.bits / 8 * kLanes;
  static constexpr int kHeaderBytes = kFields.codes * kLanes;

 public:
  HWY_INLINE PackedSpan(const TiledWeights& weights, int64_t tile, int64_t span)
      : panel_stride_(weights.panel_stride()) {
    // A group that is longer than the scheme's smallest is a block of several spans.
    const int shift = kScheme.variable_group
                          ? std::countr_zero<unsigned>(weights.layout().group / Traits::kSpan)
                          : 0;
    const int64_t block_bytes = kHeaderBytes + (int64_t{kCodeBytes} << shift);
    header_ = weights.tile(tile) + (span >> shift) * block_bytes;
    codes_ = header_ + kHeaderBytes + (span & ((1 << shift) - 1)) * kCodeBytes;
  }

  /// Spreads the requests for later weights evenly over the steps.
  HWY_INLINE void prefetch(int step) const {
    constexpr int kStepBytes = (kHeaderBytes + kCodeBytes) / (Traits::kSpan / Traits::kStep);
    for (int panel = 0; panel < kPanels; ++panel) {
      prefetch_ahead(codes_ + panel * panel_stride_ + step * kStepBytes, kStepBytes);
    }
  }

  HWY_INLINE typename Traits::Dots::Codes codes(int panel, int step, int quad) const {
    const int chunk = step * (Traits::kStep / kChunk) + quad / kChunkQuads;
    const std::byte* words = codes_ + panel * panel_stride_ + chunk * kScheme.bits * kLanes * 4;
    return Traits::Dots::prepare(levels(words, quad % kChunkQuads));
  }

  HWY_INLINE Ints factor(int panel, int group) const {
    const std::byte* from = field(kFields.scales + group, panel);
    return Traits::Dots::factor(kScheme.scale == ScaleKind::Sub8
                                    ? load_ints<int8_t>(from)
                                    : load_ints<uint8_t>(from) & hn::Set(kI32, 15));
  }

  HWY_INLINE Floats scale(int panel) const {
    switch (kScheme.scale) {
      case ScaleKind::None: return splat(1);
      case ScaleKind::F16: return halves(kFields.scales, panel);
      case ScaleKind::F32: return floats(kFields.scales, panel);
      case ScaleKind::E8M0: return from_e8m0(bytes(kFields.scales, panel));
      case ScaleKind::UE4M3: return from_ue4m3(bytes(kFields.scales, panel));
      default: return halves(kFields.super_scale, panel);
    }
  }

  HWY_INLINE Floats offset(int panel, int group) const {
    switch (kScheme.offset) {
      case OffsetKind::F16: return hn::Neg(halves(kFields.offsets, panel));
      case OffsetKind::Sub4:
        return hn::ConvertTo(kF32, hn::ShiftRight<4>(bytes(kFields.scales + group, panel))) *
               halves(kFields.super_offset, panel);
      case OffsetKind::Sub8:
        return hn::ConvertTo(kF32, bytes(kFields.offsets + group, panel)) *
               halves(kFields.super_offset, panel);
      case OffsetKind::ZeroU8:
        return hn::ConvertTo(kF32, bytes(kFields.offsets, panel)) * scale(panel);
      case OffsetKind::ZeroF32: return floats(kFields.offsets, panel) * scale(panel);
      default: return splat(0);
    }
  }

 private:
  HWY_INLINE const std::byte* field(int start, int panel) const {
    return header_ + panel * panel_stride_ + start * kLanes;
  }
  HWY_INLINE Ints bytes(int start, int panel) const {
    return load_ints<uint8_t>(field(start, panel));
  }
  HWY_INLINE Floats halves(int start, int panel) const {
    return load(field(start, panel), DType::F16);
  }
  HWY_INLINE Floats floats(int start, int panel) const {
    return load(field(start, panel), DType::F32);
  }

  static HWY_INLINE Floats from_e8m0(Ints bits) {
    // The two smallest scales are subnormal.
    const Ints one = hn::Set(kI32, 1);
    return hn::BitCast(kF32, hn::IfThenElse(bits > one, hn::ShiftLeft<23>(bits - one),
                                            hn::ShiftLeft<21>(bits + one)));
  }

  static HWY_INLINE Floats from_ue4m3(Ints bits) {
    bits = hn::IfThenZeroElse(bits == hn::Set(kI32, 0x7F), bits & hn::Set(kI32, 0x7F));
    const Floats normal = hn::BitCast(kF32, hn::ShiftLeft<20>(bits) + hn::Set(kI32, 119 << 23));
    const Floats subnormal = hn::ConvertTo(kF32, bits) * splat(0x1p-10F);
    return hn::IfThenElse(hn::RebindMask(kF32, bits < hn::Set(kI32, 8)), subnormal, normal);
  }

  /// A plane's bits for one quad, moved `raise` bits above their place in a code.
  static HWY_INLINE Words plane_bits(const std::byte* words, Plane plane, int quad, int raise = 0) {
    const auto* from = reinterpret_cast<const uint32_t*>(words) + plane.word(quad) * kLanes;
    const Words word = hn::LoadU(kU32, from);
    const int down = plane.shift(quad) - plane.first_bit - raise;
    const Words moved = down >= 0 ? hn::ShiftRightSame(word, down) : hn::ShiftLeftSame(word, -down);
    return plane.width == 8 ? word : moved & hn::Set(kU32, plane.mask() << raise);
  }

  static HWY_INLINE Words levels(const std::byte* words, int quad) {
    constexpr Plane kLow = Plane::low(kScheme.bits);
    constexpr Plane kHigh = Plane::high(kScheme.bits);
    const Words low = plane_bits(words, kLow, quad, kScheme.code == CodeKind::Sign ? 1 : 0);
    if constexpr (kHigh.width > 0) return low | plane_bits(words, kHigh, quad);
    if constexpr (kScheme.code == CodeKind::TableNl || kScheme.code == CodeKind::TableFp4) {
      alignas(16) static constexpr std::array<uint8_t, 16> kTable =
          raised(kScheme.code == CodeKind::TableNl ? kNlLevels : kFp4Levels, Traits::kZero);
      return look_up(kTable.data(), low);
    }
    return low;
  }

  int64_t panel_stride_;
  const std::byte* header_;
  const std::byte* codes_;
};

template <SchemeId kId>
class UnpackedSpan {
  using Traits = Integer<kId>;
  using Codes = typename Traits::Dots::Codes;
  static constexpr int kSteps = Traits::kSpan / Traits::kStep;
  static constexpr int kQuads = Traits::kStep / kQuad;

 public:
  HWY_INLINE void unpack(const PackedSpan<kId>& packed) {
    for (int step = 0; step < kSteps; ++step) {
      packed.prefetch(step);
      for (int panel = 0; panel < kPanels; ++panel) {
        PACKDOT_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          codes_[step][quad][panel] = packed.codes(panel, step, quad);
        }
      }
    }
    for (int panel = 0; panel < kPanels; ++panel) {
      scales_[panel] = packed.scale(panel);
      for (int group = 0; group < Traits::kGroups; ++group) {
        if constexpr (Traits::kScheme.has_supers())
          factors_[group][panel] = packed.factor(panel, group);
        if constexpr (Traits::kOffsets) offsets_[group][panel] = packed.offset(panel, group);
      }
    }
  }

  HWY_INLINE void prefetch(int /*step*/) const {}
  HWY_INLINE Codes codes(int panel, int step, int quad) const { return codes_[step][quad][panel]; }
  HWY_INLINE Ints factor(int panel, int group) const { return factors_[group][panel]; }
  HWY_INLINE Floats scale(int panel) const { return scales_[panel]; }
  HWY_INLINE Floats offset(int panel, int group) const { return offsets_[group][panel]; }

 private:
  Codes codes_[kSteps][kQuads][kPanels];
  Floats scales_[kPanels];
  Ints factors_[Traits::kGroups][kPanels];
  Floats offsets_[Traits::kGroups][kPanels];
};

PACKDOT_SIMD_END
