#pragma once

#include "backends/cuda/kernels/decode.cuh"
#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/linear.h"

namespace packdot::cuda {

/// Reads rows out of the matmul's layout, so that a tied output head is resident once.
template <SchemeId Id>
__global__ void __launch_bounds__(kEmbedThreads) embed(const __grid_constant__ EmbedArgs args) {
  using Decode = Decoder<Id>;
  start_next_kernel();
  wait_for_previous_kernel();
  const TiledMatrix& table = args.table;
  const int slabs = (table.cols + kSlab - 1) / kSlab;
  const int64_t quad = (int64_t{blockIdx.x} * kEmbedThreads + threadIdx.x) / 4;
  const int64_t token = quad / slabs;
  if (token >= args.tokens) return;
  const int first = static_cast<int>(quad % slabs) * kSlab;

  const bool known = args.ids[token] >= 0 && args.ids[token] < table.rows;
  const int id = known ? args.ids[token] : 0;
  const bool upper = id >= table.half_rows();
  const int in_half = upper ? id - table.half_rows() : id;
  const int lane = in_half % 8 * 4 + threadIdx.x % 4;
  const std::byte* tile = table.tile(in_half / 8);
  const float row_scale = table.row_scales ? table.row_scales[id] : 1.0F;

  const auto codes =
      Decode::load_codes(tile + first / kSlab * Decode::kSlabBytes, lane, global_grid<Id>());
  const Affine super = Decode::load_super_group(
      tile + table.supers_at + first / kSuperGroup * Decode::kSuperGroupBytes, lane);
#pragma unroll
  for (int pair = 0; pair < kSlabPairs; pair += 2) {
    const int col = first + 4 * pair + lane % 4 * 2;
    if (col >= table.cols) break;
    const Affine group = Decode::load_group(
        tile + table.groups_at + (col >> table.group_shift) * Decode::kGroupBytes, lane, super);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float weight =
          upper ? Decode::exact(codes, pair + 1, i, group) : Decode::exact(codes, pair, i, group);
      if (col + i < table.cols)
        store_element(args.y, token, col + i, known ? weight * row_scale : 0);
    }
  }
}

}  // namespace packdot::cuda
