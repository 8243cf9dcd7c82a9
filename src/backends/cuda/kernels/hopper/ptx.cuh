// Hopper's asynchronous copies (TMA, the tensor memory accelerator), mbarriers and clusters, each
// under a name.
#pragma once

#include <cuda.h>

#include "backends/cuda/kernels/hopper/resources.h"
#include "backends/cuda/kernels/ptx.cuh"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

/// An address that stays in a register. The compiler would otherwise derive it from the block's
/// rank, a slow special register, in every round of a loop.
PACKDOT_DEVICE std::byte* held(std::byte* shared) {
  return static_cast<std::byte*>(
      __cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(shared), 0)));
}

/// True in one lane of the warp. Unlike a test of the lane, it tells the compiler so.
PACKDOT_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred own; elect.sync _|own, 0xFFFFFFFF; selp.b32 %0, 1, 0, own; }"
               : "=r"(elected));
  return elected != 0;
}

/// A barrier in shared memory. A phase ends when its arrivals, and the bytes they announced, are
/// in.
class Barrier {
 public:
  PACKDOT_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  PACKDOT_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  PACKDOT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Arrives at the same barrier in block `rank` of the cluster, if `wanted`.
  PACKDOT_DEVICE void arrive_in(int rank, bool wanted) {
    asm volatile(
        "{ .reg .pred wanted; .reg .b32 there; setp.ne.b32 wanted, %2, 0;\n"
        "mapa.shared::cluster.u32 there, %0, %1;\n"
        "@wanted mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address()),
        "r"(rank), "r"(int{wanted})
        : "memory");
  }

  /// Waits for the end of the phase with this parity. Before the first, parity 1 has ended.
  PACKDOT_DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  PACKDOT_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

PACKDOT_DEVICE void fence_new_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Shows new barriers to the block's threads and to TMA.
PACKDOT_DEVICE void publish_barriers() {
  fence_new_barriers();
  __syncthreads();
}

/// The two barriers of one stage of a ring.
struct StageBarriers {
  Barrier filled;
  Barrier drained;

  /// A warp of another block arrives just once.
  PACKDOT_DEVICE void init(int copying_threads, int reading_warps, int other_warps = 0) {
    filled.init(copying_threads);
    drained.init(reading_warps * kWarp + other_warps);
  }
};

PACKDOT_DEVICE void copy_bytes(void* shared, const void* global, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(done.address())
      : "memory");
}

/// For bytes that are read only once. They are the first to leave L2, which so keeps code and
/// activations.
PACKDOT_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// As copy_bytes, with that policy.
PACKDOT_DEVICE void stream_bytes(void* shared, const void* global, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(done.address()), "l"(evict_first())
      : "memory");
}

PACKDOT_DEVICE void prefetch_bytes_to_l2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

PACKDOT_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Copies the map's box from these coordinates, the fastest first. What lies outside is zero.
PACKDOT_DEVICE void copy_box(void* shared, const CUtensorMap& map, int x, int y, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(x), "r"(y), "r"(done.address())
      : "memory");
}

PACKDOT_DEVICE void copy_box(void* shared, const CUtensorMap& map, int x, int y, int z,
                             Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address())
      : "memory");
}

/// The same for a box that is read only once.
PACKDOT_DEVICE void stream_box(void* shared, const CUtensorMap& map, int x, int y, int z,
                               Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address()), "l"(evict_first())
      : "memory");
}

PACKDOT_DEVICE void stream_box(void* shared, const CUtensorMap& map, int x, int y, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(x), "r"(y), "r"(done.address()), "l"(evict_first())
      : "memory");
}

/// Copies a box to both blocks of a cluster of two, and counts its bytes on the barrier of each.
PACKDOT_DEVICE void copy_box_to_pair(void* shared, const CUtensorMap& map, int x, int y,
                                     Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(x), "r"(y), "r"(done.address()), "h"(uint16_t{3})
      : "memory");
}

/// Some channels at one tap of a run of windows, which starts with the window at `corner`.
struct TapOfWindows {
  int channel;
  int2 corner;
  ushort2 tap;
};

/// Copies from a map of windows, to this block or to both of a pair.
PACKDOT_DEVICE void copy_tap(void* shared, const CUtensorMap& map, const TapOfWindows& from,
                             bool to_pair, Barrier& done) {
  asm volatile(
      "{ .reg .pred pair; setp.ne.b32 pair, %8, 0;\n"
      "@!pair cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, 0}], [%5], {%6, %7};\n"
      "@pair cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, 0}], [%5], {%6, %7}, 3; }" ::"r"(
          shared_address(shared)),
      "l"(&map), "r"(from.channel), "r"(from.corner.x), "r"(from.corner.y), "r"(done.address()),
      "h"(from.tap.x), "h"(from.tap.y), "r"(int{to_pair})
      : "memory");
}

/// Stores four 8 × 8 matrices of 16-bit values. Lane 8i + r places row r of matrix i.
PACKDOT_DEVICE void store_matrices(void* row, const uint32_t (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

/// Stores two or four 8 × 8 matrices of 16-bit values, transposed. Lane 8i + r places row r of
/// matrix i.
PACKDOT_DEVICE void store_matrices_transposed(void* row, const uint32_t (&pairs)[2]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1])
      : "memory");
}

PACKDOT_DEVICE void store_matrices_transposed(void* row, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// Shows this thread's writes to shared memory to TMA and to wgmma.
PACKDOT_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Starts to store a box, or to add it to what is there. What lies outside the map is dropped.
PACKDOT_DEVICE void store_box(const CUtensorMap& map, int x, int y, const void* shared, bool adds) {
  if (adds) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
            "l"(&map),
        "r"(x), "r"(y), "r"(shared_address(shared))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
        "r"(x), "r"(y), "r"(shared_address(shared))
        : "memory");
  }
}

PACKDOT_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until this thread's committed stores are done with shared memory.
PACKDOT_DEVICE void wait_for_stores_to_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Barriers among `Threads` of a block. Number 0 belongs to __syncthreads.

template <int Threads, int Number>
PACKDOT_DEVICE void sync_named() {
  asm volatile("bar.sync %0, %1;" ::"n"(Number), "n"(Threads) : "memory");
}

template <int Threads, int Number>
PACKDOT_DEVICE void arrive_named() {
  asm volatile("bar.arrive %0, %1;" ::"n"(Number), "n"(Threads) : "memory");
}

/// For either of the first two warpgroups.
PACKDOT_DEVICE void sync_warpgroup(int warp) {
  warp < 4 ? sync_named<kWarpgroup, 2>() : sync_named<kWarpgroup, 3>();
}

/// Waits for the threads of the cluster that have not left. It shows them new barriers but no
/// other writes, which would cost a fence as wide as the device.
PACKDOT_DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// Its two halves, for a block that has work to do in between.
PACKDOT_DEVICE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
PACKDOT_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Writes to the same place in block `rank` of the cluster, and counts the bytes on its barrier.
PACKDOT_DEVICE void send(int rank, float4* shared, const float4& value, Barrier& done) {
  asm volatile(
      "{ .reg .b32 to, done;\n"
      "mapa.shared::cluster.u32 to, %1, %0;\n"
      "mapa.shared::cluster.u32 done, %2, %0;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, "
      "[done]; }" ::"r"(rank),
      "r"(shared_address(shared)), "r"(done.address()), "f"(value.x), "f"(value.y), "f"(value.z),
      "f"(value.w)
      : "memory");
}

// A whole warpgroup sets its number of registers, so that producers can hand theirs to consumers.

template <int Registers>
PACKDOT_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
PACKDOT_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace packdot::cuda
