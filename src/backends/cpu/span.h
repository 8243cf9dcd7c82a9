// The weights of one tile over one span of activations, as the integer kernels read them: straight
// from the layout, or unpacked beforehand. Both kinds offer, for each panel of the tile,
//
//   codes(panel, step, quad)  a quad of unsigned levels, counted from the start of a step
//   factor(panel, group)      the integer scale of a group, if kFactors says that one is due
//   scale(panel)              the f32 scale of the span
//   offset(panel, group)      what to subtract from each weight of a group
//   offset_pair(panel, pair)  or, with kIntegerOffsets, two groups' offsets in the halves of a lane
//   offset_scale(panel)       and the f32 scale of those
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/dot.h"
#include "backends/cpu/fp4.h"
#include "backends/cpu/grid.h"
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
                               : kScheme.code == CodeKind::TableNl || kScheme.code == CodeKind::E4M3
                                   ? 128
                               : kScheme.has_grid() ? kScheme.grid.peak()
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

  /// Applying small integers two at a time halves the multiplications.
  static constexpr bool kIntegerOffsets = kPairDot && kOffsets && kScheme.has_supers();
  /// A code times its group's scale fits a byte, so unpacking can do that product for all tokens.
  static constexpr bool kFoldable =
      kFusedDot && kOffsets && kScheme.scale == ScaleKind::Sub4 && kPeak * 15 <= INT8_MAX;

  static constexpr Quantization kInput = {.span = kSpan,
                                          .part = kOffsets ? kGroup : kRun,
                                          .zero = kZero,
                                          .wide = kWide,
                                          .term = kIntegerOffsets ? Term::SumOfCodes
                                                  : kOffsets      ? Term::Sum
                                                                  : Term::Bias,
                                          .per_row = kExact,
                                          .for_grid = kScheme.has_grid()};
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
  static constexpr int kCodeBytes = [] {
    return kLanes * (kScheme.has_grid() ? 4 * GridFields(kScheme.grid).words
                                        : Traits::kSpan * kScheme.bits / 8);
  }();
  static constexpr int kFoundWords =
      kScheme.has_grid() ? Traits::kSpan / kChunk * kScheme.bits * kLanes : 0;
  static constexpr int kHeaderBytes = kFields.codes * kLanes;

 public:
  static constexpr bool kFactors = kScheme.has_supers();
  /// Neighbouring quads lie this many bits apart in a word. Left there, they share one shift.
  static constexpr int kRaise = kScheme.bits <= 2 ? kScheme.bits : 0;

  HWY_INLINE PackedSpan(const TiledWeights& weights, int64_t tile, int64_t span)
      : panel_stride_(weights.panel_stride()) {
    // A group that is longer than the scheme's smallest is a block of several spans.
    const int shift = kScheme.variable_group
                          ? std::countr_zero<unsigned>(weights.layout().group / Traits::kSpan)
                          : 0;
    const int64_t block_bytes = kHeaderBytes + (int64_t{kCodeBytes} << shift);
    header_ = weights.tile(tile) + (span >> shift) * block_bytes;
    codes_ = header_ + kHeaderBytes + (span & ((1 << shift) - 1)) * kCodeBytes;
    if constexpr (kScheme.has_grid()) {
      for (int panel = 0; panel < kPanels; ++panel) {
        GridBlock<kId>::look_up(reinterpret_cast<const uint32_t*>(codes_ + panel * panel_stride_),
                                found_[panel].data());
      }
    }
  }

  /// Spreads the requests for later weights evenly over the steps.
  HWY_INLINE void prefetch(int step) const {
    constexpr int kStepBytes = (kHeaderBytes + kCodeBytes) / (Traits::kSpan / Traits::kStep);
    // The best distances on Zen 5 with AVX-512, and on Zen 3 with AVX2.
    constexpr uintptr_t kDistance = kLanes == 16 ? 4096 : 768;
    for (int panel = 0; panel < kPanels; ++panel) {
      prefetch_ahead(codes_ + panel * panel_stride_ + step * kStepBytes, kStepBytes, kDistance);
    }
  }

  /// A byte for each level. `raise` multiplies them by that power of two.
  HWY_INLINE Words quad_of(int panel, int step, int quad, int raise = 0) const {
    const int chunk = step * (Traits::kStep / kChunk) + quad / kChunkQuads;
    const std::byte* words = kScheme.has_grid() ? reinterpret_cast<const std::byte*>(&found_[panel])
                                                : codes_ + panel * panel_stride_;
    return levels(words + chunk * kScheme.bits * kLanes * 4, quad % kChunkQuads, raise);
  }

  HWY_INLINE typename Traits::Dots::Codes codes(int panel, int step, int quad,
                                                int raise = 0) const {
    return Traits::Dots::prepare(quad_of(panel, step, quad, raise));
  }

  HWY_INLINE Ints factor(int panel, int group) const {
    return Traits::Dots::factor(sub_scale(panel, group));
  }

  HWY_INLINE Ints sub_scale(int panel, int group) const {
    if constexpr (kScheme.scale == ScaleKind::Odd4) {
      const Ints twice = hn::ShiftLeft<1>(bytes(kFields.scales + group / 2, panel));
      const Ints own = hn::ShiftRightSame(twice, group % 2 * 4) & hn::Set(kI32, 30);
      return own | hn::Set(kI32, 1);
    }
    const std::byte* from = field(kFields.scales + group, panel);
    return kScheme.scale == ScaleKind::Sub8 ? load_ints<int8_t>(from)
                                            : load_ints<uint8_t>(from) & hn::Set(kI32, 15);
  }

  HWY_INLINE Floats scale(int panel) const {
    switch (kScheme.scale) {
      case ScaleKind::None: return splat(1);
      case ScaleKind::F16: return halves(kFields.scales, panel);
      case ScaleKind::F32: return floats(kFields.scales, panel);
      case ScaleKind::E8M0: return half_e8m0(bytes(kFields.scales, panel));
      case ScaleKind::UE4M3: return from_ue4m3(bytes(kFields.scales, panel));
      case ScaleKind::Odd4: return halves(kFields.super_scale, panel) * splat(kScheme.grid.unit);
      default: return halves(kFields.super_scale, panel);
    }
  }

  HWY_INLINE Floats offset(int panel, int group) const {
    const Floats stored = stored_offset(panel, group);
    return Traits::Dots::kLowered ? hn::NegMulAdd(splat(128), scale(panel), stored) : stored;
  }

  HWY_INLINE Floats stored_offset(int panel, int group) const {
    switch (kScheme.offset) {
      case OffsetKind::F16: return hn::Neg(halves(kFields.offsets, panel));
      case OffsetKind::Sub4:
      case OffsetKind::Sub8:
        return hn::ConvertTo(kF32, sub_offset(panel, group)) * offset_scale(panel);
      case OffsetKind::ZeroU8:
        return hn::ConvertTo(kF32, bytes(kFields.offsets, panel)) * scale(panel);
      case OffsetKind::ZeroF32: return floats(kFields.offsets, panel) * scale(panel);
      default: return splat(0);
    }
  }

  HWY_INLINE Ints offset_pair(int panel, int pair) const {
    return sub_offset(panel, 2 * pair) | hn::ShiftLeft<16>(sub_offset(panel, 2 * pair + 1));
  }
  HWY_INLINE Floats offset_scale(int panel) const { return halves(kFields.super_offset, panel); }

 private:
  HWY_INLINE Ints sub_offset(int panel, int group) const {
    if (kScheme.offset == OffsetKind::Sub8) return bytes(kFields.offsets + group, panel);
    return hn::ShiftRight<4>(bytes(kFields.scales + group, panel));
  }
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

  static HWY_INLINE Floats from_ue4m3(Ints bits) {
    bits = hn::IfThenZeroElse(bits == hn::Set(kI32, 0x7F), bits & hn::Set(kI32, 0x7F));
    const Floats normal = hn::BitCast(kF32, hn::ShiftLeft<20>(bits) + hn::Set(kI32, 119 << 23));
    const Floats subnormal = hn::ConvertTo(kF32, bits) * splat(0x1p-10F);
    return hn::IfThenElse(hn::RebindMask(kF32, bits < hn::Set(kI32, 8)), subnormal, normal);
  }

  /// A plane's bits for one quad, moved `raise` bits above their place in a code.
  static HWY_INLINE Words plane_bits(const std::byte* words, Plane plane, int quad, int raise = 0) {
    const auto* from = reinterpret_cast<const uint32_t*>(words) + plane.word(quad) * kLanes;
    const Words word = load_once(from);
    const int down = plane.shift(quad) - plane.first_bit - raise;
    const Words moved = down >= 0 ? hn::ShiftRightSame(word, down) : hn::ShiftLeftSame(word, -down);
    return plane.width == 8 ? word : moved & hn::Set(kU32, plane.mask() << raise);
  }

  static HWY_INLINE Words levels(const std::byte* words, int quad, int raise) {
    constexpr Plane kLow = Plane::low(kScheme.bits);
    constexpr Plane kHigh = Plane::high(kScheme.bits);
    Words codes = plane_bits(words, kLow, quad, raise + (kScheme.code == CodeKind::Sign ? 1 : 0));
    if constexpr (kHigh.width > 0) codes = codes | plane_bits(words, kHigh, quad);
    if constexpr (kScheme.has_table()) {
      alignas(16) static constexpr std::array<uint8_t, 16> kTable =
          raised(kScheme.table(), Traits::kZero);
      return look_up(kTable.data(), codes);
    }
    return codes;
  }

  int64_t panel_stride_;
  const std::byte* header_;
  const std::byte* codes_;
  alignas(kScheme.has_grid() ? kCacheLine : 4) std::array<uint32_t, kFoundWords> found_[kPanels];
};

/// With kMatrixDot, an even quad and the next hold both quads of the panel's low and high rows.
template <SchemeId kId>
class UnpackedSpan {
  using Traits = Integer<kId>;
  using Codes = typename Traits::Dots::Codes;
  static constexpr int kSteps = Traits::kSpan / Traits::kStep;
  static constexpr int kQuads = Traits::kStep / kQuad;

 public:
  static constexpr bool kFactors = Traits::kScheme.has_supers() && !Traits::kFoldable;
  static constexpr int kRaise = 0;

  HWY_INLINE void unpack(const PackedSpan<kId>& packed) {
    for (int step = 0; step < kSteps; ++step) {
      packed.prefetch(step);
      for (int panel = 0; panel < kPanels; ++panel) {
        PACKDOT_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          Codes codes = packed.codes(panel, step, quad);
          if constexpr (Traits::kFoldable) {
            const int group = (step * Traits::kStep + quad * kQuad) / Traits::kGroup;
            codes = codes * hn::BitCast(kU32, packed.factor(panel, group));
          }
          if constexpr (kMatrixDot) {
            if (quad % 2 == 1) pair_quads(codes_[step][quad - 1][panel], codes);
          }
          codes_[step][quad][panel] = codes;
        }
      }
    }
    for (int panel = 0; panel < kPanels; ++panel) {
      scales_[panel] = packed.scale(panel);
      if constexpr (kFactors) {
        for (int group = 0; group < Traits::kGroups; ++group)
          factors_[group][panel] = packed.factor(panel, group);
      }
      if constexpr (Traits::kIntegerOffsets) {
        offset_scales_[0][panel] = packed.offset_scale(panel);
        for (int pair = 0; pair < kPairs; ++pair)
          offset_pairs_[pair][panel] = packed.offset_pair(panel, pair);
      } else if constexpr (Traits::kOffsets) {
        for (int group = 0; group < Traits::kGroups; ++group)
          offsets_[group][panel] = packed.offset(panel, group);
      }
    }
  }

  HWY_INLINE void prefetch(int /*step*/) const {}
  HWY_INLINE Codes codes(int panel, int step, int quad, int /*raise*/) const {
    return codes_[step][quad][panel];
  }
  HWY_INLINE Ints factor(int panel, int group) const { return factors_[group][panel]; }
  HWY_INLINE Floats scale(int panel) const { return scales_[panel]; }
  HWY_INLINE Floats offset(int panel, int group) const { return offsets_[group][panel]; }
  HWY_INLINE Ints offset_pair(int panel, int pair) const { return offset_pairs_[pair][panel]; }
  HWY_INLINE Floats offset_scale(int panel) const { return offset_scales_[0][panel]; }

 private:
  static constexpr int kPairs = Traits::kIntegerOffsets ? Traits::kGroups / 2 : 0;
  static constexpr int kFloatOffsets = Traits::kOffsets && kPairs == 0 ? Traits::kGroups : 0;

  Codes codes_[kSteps][kQuads][kPanels];
  Floats scales_[kPanels];
  // What a scheme does not use takes no room in the cache.
  std::array<Ints[kPanels], kFactors ? Traits::kGroups : 0> factors_;
  std::array<Floats[kPanels], kFloatOffsets> offsets_;
  std::array<Ints[kPanels], kPairs> offset_pairs_;
  std::array<Floats[kPanels], kPairs == 0 ? 0 : 1> offset_scales_;
};

PACKDOT_SIMD_END
