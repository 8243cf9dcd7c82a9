// A *run* is 16 keys or values in shared memory. Pages hold whole runs.
#pragma once

#include "backends/cuda/kernels/cache_rows.cuh"

namespace packdot::cuda {

template <int HeadSize>
struct RunRows {
  static constexpr int kPitch = run_pitch(HeadSize);

  static PACKDOT_DEVICE unsigned offset(unsigned token, unsigned channel) {
    return token * kPitch + 2 * channel;
  }
};

template <int HeadSize>
using RunReader = CacheRows<HeadSize, RunRows<HeadSize>, 16, kWarp>;

/// A warp starts to copy aligned rows to a run. The rest of it becomes zeros: the pool may hold NaN
/// there, which no weight would cancel.
template <int HeadSize>
PACKDOT_DEVICE void request_run(std::byte* to, const Rows& from, const KeyRows& rows,
                                int head_size = HeadSize) {
  constexpr int kRowLanes = HeadSize / 8;
  constexpr int kStep = kWarp / kRowLanes;
  const int own = threadIdx.x % kWarp / kRowLanes, col = threadIdx.x % kRowLanes * 8;
  const std::byte* source = from.row(rows.first + own) + 2 * col;
  const int valid = col < head_size ? rows.count - own : 0;
#pragma unroll
  for (int row = 0; row < 16; row += kStep, source += kStep * from.pitch) {
    copy_async(to + (own + row) * run_pitch(HeadSize) + 2 * col, source, row < valid);
  }
}

}  // namespace packdot::cuda
