// Hands the rows of a KvPages to the softmax, a block at a time.
#pragma once

#include <array>

#include "backends/cpu/dot.h"
#include "backends/cpu/fp4.h"
#include "backends/cpu/softmax.h"

PACKDOT_SIMD_BEGIN

/// 16-bit rows are passed on where they lie. E4M3 and nvfp4 rows are exact in bf16, and are decoded
/// to it in the first-level cache, once for all the queries of a tile.
class CacheReader {
 public:
  CacheReader(const KvPages& cache, Workspace& workspace)
      : cache_(cache),
        size_(cache.head_size()),
        decoded_(
            workspace.own<uint16_t>(cache.coding == KvCoding::Float ? 0 : 2 * kBlockKeys * size_)) {
  }

  /// Of the rows in a block.
  DType type() const { return cache_.coding == KvCoding::Float ? cache_.keys.type : DType::BF16; }

  /// `first` is the place of `row` in its sequence.
  KeyBlock block(int64_t row, int64_t first, int count) const {
    if (cache_.coding == KvCoding::Float) {
      return {cache_.keys.row(row), cache_.values.row(row), first, count};
    }
    return {decode(cache_.keys, cache_.key_scales, row, count, decoded_),
            decode(cache_.values, cache_.value_scales, row, count, decoded_ + kBlockKeys * size_),
            first, count};
  }

 private:
  static constexpr int kGroup = group_size(Fp4Format::Nvfp4);

  static HWY_INLINE Floats e4m3(const std::byte* from) {
    const Ints bytes = load_ints<uint8_t>(from);
    const Floats half = half_e4m3(bytes);
    return hn::IfThenElse(hn::Abs(half) == splat(240), splat(NAN), half + half);
  }

  static HWY_INLINE void store_exact(Floats values, uint16_t* to) {
    const Narrow<uint16_t> u16;
    const Words upper = hn::ShiftRight<16>(hn::BitCast(kU32, values));
    hn::StoreU(hn::DemoteTo(u16, hn::BitCast(kI32, upper)), u16, to);
  }

  /// Twice the E2M1 values of kLanes codes, from code `first` of a group on.
  static HWY_INLINE Floats levels(const std::byte* group, int first) {
    static constexpr auto kShifts = [] {
      std::array<uint32_t, kGroup> shifts = {};
      for (int i = 0; i < kGroup; ++i) shifts[i] = 28 - i % 8 * 4;
      return shifts;
    }();
    const auto word = [&](int code) { return load_unaligned<uint32_t>(group + code / 8 * 4); };
    const Words words = hn::IfThenElse(hn::FirstN(kU32, 8), hn::Set(kU32, word(first)),
                                       hn::Set(kU32, word(first + kLanes - 1)));
    // Looked up in a word's top byte, a level gets its sign from the shift back.
    const Words codes = hn::ShiftRight<4>(words << hn::LoadU(kU32, &kShifts[first]));
    const Words top = look_up(reinterpret_cast<const uint8_t*>(kFp4Levels.data()),
                              codes & hn::Set(kU32, 0x0F000000));
    return hn::ConvertTo(kF32, hn::ShiftRight<24>(hn::BitCast(kI32, top)));
  }

  const std::byte* decode(const Tensor& codes, const Tensor& scales, int64_t row, int count,
                          uint16_t* to) const {
    if (cache_.coding == KvCoding::E4m3) {
      decode_e4m3(codes.row(row), count * size_, to);
    } else {
      decode_nvfp4(codes.row(row), scales.row(row), count * size_ / kGroup, to);
    }
    return reinterpret_cast<const std::byte*>(to);
  }

  static void decode_e4m3(const std::byte* codes, int64_t count, uint16_t* to) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      prefetch_ahead(codes + i, 1);
      store_exact(e4m3(codes + i), to + i);
    }
    for (; i < count; ++i) to[i] = f32_to_bf16(e4m3_value(codes[i]));
  }

  static void decode_nvfp4(const std::byte* codes, const std::byte* scales, int64_t groups,
                           uint16_t* to) {
    float halves[kBlockKeys * kMaxHeadSize / kGroup];
    int64_t i = 0;
    for (; i + kLanes <= groups; i += kLanes) store(e4m3(scales + i) * splat(0.5F), halves + i);
    for (; i < groups; ++i) halves[i] = half_scale(Fp4Format::Nvfp4, scales[i]);
    for (int64_t group = 0; group < groups; ++group, codes += kGroup / 2, to += kGroup) {
      PACKDOT_UNROLL
      for (int d = 0; d < kGroup; d += kLanes) {
        store_exact(levels(codes, d) * splat(halves[group]), to + d);
      }
    }
  }

  const KvPages& cache_;
  int64_t size_;
  uint16_t* decoded_;  ///< a block of keys, then its values
};

PACKDOT_SIMD_END
