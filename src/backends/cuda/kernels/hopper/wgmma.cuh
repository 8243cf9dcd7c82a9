// The asynchronous product of a warpgroup: sums[64 × N] += a[64 × K] · b[K × N], where K is 32
// bytes. Each of the four warps holds 16 rows of `a` and of the sums, as mma.sync would.
#pragma once

#include <type_traits>

#include "backends/cuda/kernels/hopper/ptx.cuh"

namespace packdot::cuda {

enum class Product : uint8_t {
  Bf16,
  F16,
  Bf16Transposed,  ///< in these two, a row of b in memory runs along N, not K
  F16Transposed,
  Int8,
  E4m3,
};

template <Product Kind>
using SumOf = std::conditional_t<Kind == Product::Int8, int32_t, float>;

/// Describes a `b` in shared memory, in swizzled rows of 128 bytes. A transposed one continues
/// along N after `panel_bytes`.
class SharedOperand {
 public:
  PACKDOT_DEVICE explicit SharedOperand(const void* first, uint32_t panel_bytes = 16)
      : low_((shared_address(first) & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16) {}

  /// The descriptor of what lies `bytes` further on.
  PACKDOT_DEVICE uint64_t at(int bytes) const {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightRows = uint64_t{1024 >> 4} << 32;
    return kSwizzled | kEightRows | (low_ + (bytes >> 4));
  }

  /// Keeps the compiler from computing its descriptors ahead of a loop, where dozens would spill.
  PACKDOT_DEVICE void pin() { asm volatile("" : "+r"(low_)); }

 private:
  uint32_t low_;
};

/// Keeps the compiler from moving the uses of these registers across this point.
template <class T>
PACKDOT_DEVICE void pin(T& value) {
  if constexpr (std::is_array_v<T>) {
#pragma unroll
    for (size_t i = 0; i < std::extent_v<T>; ++i) pin(value[i]);
  } else if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(value)::"memory");
  } else {
    asm volatile("" : "+r"(value)::"memory");
  }
}

/// Comes between writing registers and a product that reads them.
PACKDOT_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

PACKDOT_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all committed products but the last `Pending` groups.
template <int Pending>
PACKDOT_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// An asm statement has to name each of up to 128 sums, so these spell out the lists.
// clang-format off
#define PACKDOT_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PACKDOT_NAMES_16 PACKDOT_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PACKDOT_NAMES_24 PACKDOT_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define PACKDOT_NAMES_32 PACKDOT_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PACKDOT_NAMES_40 PACKDOT_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PACKDOT_NAMES_48 PACKDOT_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define PACKDOT_NAMES_56 PACKDOT_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define PACKDOT_NAMES_64 PACKDOT_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define PACKDOT_NAMES_72 PACKDOT_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define PACKDOT_NAMES_80 PACKDOT_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define PACKDOT_NAMES_96 PACKDOT_NAMES_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PACKDOT_NAMES_112 PACKDOT_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define PACKDOT_NAMES_128 PACKDOT_NAMES_112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define PACKDOT_SUMS_4(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define PACKDOT_SUMS_8(c, i) PACKDOT_SUMS_4(c, i), PACKDOT_SUMS_4(c, i + 4)
#define PACKDOT_SUMS_16(c, i) PACKDOT_SUMS_8(c, i), PACKDOT_SUMS_8(c, i + 8)
#define PACKDOT_SUMS_24(c, i) PACKDOT_SUMS_16(c, i), PACKDOT_SUMS_8(c, i + 16)
#define PACKDOT_SUMS_32(c, i) PACKDOT_SUMS_24(c, i), PACKDOT_SUMS_8(c, i + 24)
#define PACKDOT_SUMS_40(c, i) PACKDOT_SUMS_32(c, i), PACKDOT_SUMS_8(c, i + 32)
#define PACKDOT_SUMS_48(c, i) PACKDOT_SUMS_40(c, i), PACKDOT_SUMS_8(c, i + 40)
#define PACKDOT_SUMS_56(c, i) PACKDOT_SUMS_48(c, i), PACKDOT_SUMS_8(c, i + 48)
#define PACKDOT_SUMS_64(c, i) PACKDOT_SUMS_56(c, i), PACKDOT_SUMS_8(c, i + 56)
#define PACKDOT_SUMS_72(c, i) PACKDOT_SUMS_64(c, i), PACKDOT_SUMS_8(c, i + 64)
#define PACKDOT_SUMS_80(c, i) PACKDOT_SUMS_72(c, i), PACKDOT_SUMS_8(c, i + 72)
#define PACKDOT_SUMS_96(c, i) PACKDOT_SUMS_80(c, i), PACKDOT_SUMS_16(c, i + 80)
#define PACKDOT_SUMS_112(c, i) PACKDOT_SUMS_96(c, i), PACKDOT_SUMS_16(c, i + 96)
#define PACKDOT_SUMS_128(c, i) PACKDOT_SUMS_112(c, i), PACKDOT_SUMS_16(c, i + 112)

#define PACKDOT_WGMMA(kind, types, flags, c, n, count, operands, add)                    \
  if constexpr (Kind == Product::kind) {                                                 \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " add ", 0;\n"                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n types                            \
                 " {" PACKDOT_NAMES_##count "}, " operands ", add" flags "; }"           \
                 : PACKDOT_SUMS_##count(c, 0)                                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));  \
  }

#define PACKDOT_DEFINE_WGMMA(n, count, operands, add)                                            \
  template <Product Kind>                                                                        \
  PACKDOT_DEVICE void wgmma(SumOf<Kind> (&sums)[count], const uint32_t (&a)[4], uint64_t b,      \
                            bool adds = true) {                                                  \
    PACKDOT_WGMMA(Bf16, "k16.f32.bf16.bf16", ", 1, 1, 0", "+f", n, count, operands, add)         \
    PACKDOT_WGMMA(F16, "k16.f32.f16.f16", ", 1, 1, 0", "+f", n, count, operands, add)            \
    PACKDOT_WGMMA(Bf16Transposed, "k16.f32.bf16.bf16", ", 1, 1, 1", "+f", n, count, operands,    \
                  add)                                                                           \
    PACKDOT_WGMMA(F16Transposed, "k16.f32.f16.f16", ", 1, 1, 1", "+f", n, count, operands, add)  \
    PACKDOT_WGMMA(Int8, "k32.s32.s8.s8", "", "+r", n, count, operands, add)                      \
    PACKDOT_WGMMA(E4m3, "k32.f32.e4m3.e4m3", ", 1, 1", "+f", n, count, operands, add)            \
  }

// wgmma<Kind>(sums, a, b, adds): N is twice the number of sums. Unless it `adds`, it replaces them.
PACKDOT_DEFINE_WGMMA(16, 8, "{%8, %9, %10, %11}, %12", "%13")
PACKDOT_DEFINE_WGMMA(32, 16, "{%16, %17, %18, %19}, %20", "%21")
PACKDOT_DEFINE_WGMMA(48, 24, "{%24, %25, %26, %27}, %28", "%29")
PACKDOT_DEFINE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36", "%37")
PACKDOT_DEFINE_WGMMA(80, 40, "{%40, %41, %42, %43}, %44", "%45")
PACKDOT_DEFINE_WGMMA(96, 48, "{%48, %49, %50, %51}, %52", "%53")
PACKDOT_DEFINE_WGMMA(112, 56, "{%56, %57, %58, %59}, %60", "%61")
PACKDOT_DEFINE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68", "%69")
PACKDOT_DEFINE_WGMMA(144, 72, "{%72, %73, %74, %75}, %76", "%77")
PACKDOT_DEFINE_WGMMA(160, 80, "{%80, %81, %82, %83}, %84", "%85")
PACKDOT_DEFINE_WGMMA(192, 96, "{%96, %97, %98, %99}, %100", "%101")
PACKDOT_DEFINE_WGMMA(224, 112, "{%112, %113, %114, %115}, %116", "%117")
PACKDOT_DEFINE_WGMMA(256, 128, "{%128, %129, %130, %131}, %132", "%133")
// clang-format on

/// The sums of the first `N` columns.
template <int N, class Sum, int All>
PACKDOT_DEVICE auto& first_sums(Sum (&sums)[All]) {
  static_assert(N / 2 <= All);
  return reinterpret_cast<Sum(&)[N / 2]>(sums);
}

/// With `a` in shared memory too, laid out like an untransposed `b`.
PACKDOT_DEVICE void wgmma_f16(float (&sums)[32], uint64_t a, uint64_t b, bool adds) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" PACKDOT_NAMES_32
      "}, %32, %33, add, 1, 1, 0, 0; }"
      : PACKDOT_SUMS_32("+f", 0)
      : "l"(a), "l"(b), "r"(int{adds}));
}

PACKDOT_DEVICE void wgmma_int8(int32_t (&sums)[64], uint64_t a, uint64_t b, bool adds) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" PACKDOT_NAMES_64 "}, %64, %65, add; }"
      : PACKDOT_SUMS_64("+r", 0)
      : "l"(a), "l"(b), "r"(int{adds}));
}

/// With `a` in shared memory, where its rows run along M, not K (MN-major).
template <bool F16>
PACKDOT_DEVICE void wgmma_transposed_a(float (&sums)[128], uint64_t a, uint64_t b) {
#define PACKDOT_WGMMA_TRANSPOSED_A(types)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32" types " {" PACKDOT_NAMES_128 \
               "}, %128, %129, 1, 1, 1, 1, 0;"                                            \
               : PACKDOT_SUMS_128("+f", 0)                                                \
               : "l"(a), "l"(b))
  if constexpr (F16) {
    PACKDOT_WGMMA_TRANSPOSED_A(".f16.f16");
  } else {
    PACKDOT_WGMMA_TRANSPOSED_A(".bf16.bf16");
  }
#undef PACKDOT_WGMMA_TRANSPOSED_A
}

}  // namespace packdot::cuda
