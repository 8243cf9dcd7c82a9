// Brings rows of a pool that cannot be copied as they are to shared memory: coded rows, which are
// exact in f16, and rows of any kind that are not aligned.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/halves.cuh"

namespace packdot::cuda {

/// Two bytes to two f16. NaN stays NaN.
PACKDOT_DEVICE uint32_t widen_e4m3(uint32_t bytes) {
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(bytes), __NV_E4M3);
  return join_halves(pair.x, pair.y);
}

/// The two codes of a byte, times the f16 in the low half of `scale`.
PACKDOT_DEVICE uint32_t widen_e2m1(uint32_t byte, uint32_t scale) {
  const uint32_t codes = byte * 0x1001;
  const uint32_t tiny = (codes << 12 & kNegativeF16x2) | (codes << 9 & 0x0E000E00);
  return multiply_f16x2(multiply_f16x2(tiny, power_f16x2(14)), broadcast_half(scale, 0));
}

/// `Threads` neighbours fill `Count` rows, with zeros after those that are given.
/// `Places::offset(row, col)` says where an element goes.
template <int HeadSize, class Places, int Count, int Threads>
class CacheRows {
 public:
  PACKDOT_DEVICE CacheRows(const PagePool& pool, bool keys, const KeyRows& rows)
      : pool_(pool),
        codes_(keys ? pool.keys : pool.values),
        scales_(keys ? pool.key_scales : pool.value_scales),
        rows_(rows) {}

  PACKDOT_DEVICE void fill(std::byte* to) const {
    if (!pool_.aligned || pool_.coding == KvCoding::Float) return fill_elements(to);
    pool_.coding == KvCoding::E4m3 ? fill_octets<KvCoding::E4m3>(to)
                                   : fill_octets<KvCoding::Nvfp4>(to);
  }

  PACKDOT_DEVICE void fill_elements(std::byte* to) const {
#pragma unroll 1
    for (int i = threadIdx.x % Threads; i < Count * HeadSize; i += Threads) {
      const int row = i / HeadSize, col = i % HeadSize;
      *reinterpret_cast<uint16_t*>(to + Places::offset(row, col)) =
          row < rows_.count && col < pool_.head_size ? element(row, col) : 0;
    }
  }

 private:
  template <class T>
  PACKDOT_DEVICE T load(const Rows& from, int row, int index) const {
    return reinterpret_cast<const T*>(from.row(rows_.first + row))[index];
  }

  /// All of a thread's loads are in flight at once.
  template <KvCoding Coding>
  PACKDOT_DEVICE void fill_octets(std::byte* to) const {
    constexpr int kRowThreads = HeadSize / 8, kStep = Threads / kRowThreads;
    const int first = threadIdx.x % Threads / kRowThreads, octet = threadIdx.x % kRowThreads;
    const int count = 8 * octet < pool_.head_size ? rows_.count : 0;
    uint2 stored[Count / kStep] = {};
#pragma unroll
    for (int i = 0; i < Count / kStep; ++i) {
      const int row = first + i * kStep;
      if (row >= count) continue;
      stored[i] = Coding == KvCoding::E4m3 ? load<uint2>(codes_, row, octet)
                                           : uint2{load<uint32_t>(codes_, row, octet),
                                                   load<uint8_t>(scales_, row, octet / 2)};
    }
#pragma unroll
    for (int i = 0; i < Count / kStep; ++i) {
      const auto pair = [&](int n) {
        const auto [x, y] = stored[i];
        return Coding == KvCoding::E4m3 ? widen_e4m3((n < 2 ? x : y) >> n % 2 * 16)
                                        : widen_e2m1(x >> 8 * n & 0xFF, widen_e4m3(y));
      };
      *reinterpret_cast<uint4*>(to + Places::offset(first + i * kStep, 8 * octet)) = {
          pair(0), pair(1), pair(2), pair(3)};
    }
  }

  PACKDOT_DEVICE uint16_t element(int row, int col) const {
    if (pool_.coding == KvCoding::Float) return load<uint16_t>(codes_, row, col);
    if (pool_.coding == KvCoding::E4m3) return widen_e4m3(load<uint8_t>(codes_, row, col));
    return widen_e2m1(load<uint8_t>(codes_, row, col / 2) >> col % 2 * 4,
                      widen_e4m3(load<uint8_t>(scales_, row, col / 16)));
  }

  const PagePool& pool_;
  const Rows& codes_;
  const Rows& scales_;
  KeyRows rows_;
};

}  // namespace packdot::cuda
