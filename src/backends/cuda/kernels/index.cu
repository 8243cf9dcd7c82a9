#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/index.h"
#include "formats/fp4.h"

namespace packdot::cuda {
namespace {

/// Four elements of the sum of a vector's heads.
PACKDOT_DEVICE Quad sum_of_heads(const QuantizeArgs& args, int64_t token, int head, int col) {
  constexpr int kInFlight = 8;
  const int64_t start = int64_t{head - head % args.parts} * args.summed + head % args.parts;
  // Adding to -0 keeps the sign of a zero.
  Quad sum = Quad::all(-0.0F);
  for (int first = 0; first < args.summed; first += kInFlight) {
    Quad terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = (start + (first + i) * args.parts) * args.head_size + col;
      terms[i] = first + i < args.summed ? load_floats(args.x, token, at, args.head_size - col)
                                         : Quad::all(-0.0F);
    }
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i) sum.v[i % 4] += terms[i / 4].v[i % 4];
  }
  return sum;
}

template <Fp4Format Format>
__global__ void __launch_bounds__(kIndexThreads)
    quantize(const __grid_constant__ QuantizeArgs args) {
  constexpr int kGroupLanes = group_size(Format) / 4;
  const int lane = threadIdx.x % kWarp;
  const int64_t vector = (int64_t{blockIdx.x} * kIndexThreads + threadIdx.x) / kWarp;
  int64_t row = vector / args.heads;
  int head = static_cast<int>(vector % args.heads);
  start_next_kernel();
  wait_for_previous_kernel();
  if (row >= args.rows) return;

  const bool padding = row >= args.tokens;
  const int slot = args.slots != nullptr ? args.slots[row] : 0;
  const Quad values = padding ? Quad{} : sum_of_heads(args, row, head, 4 * lane);
  IndexRows y = args.y.first;
  if (args.slots != nullptr) {
    if (slot < 0 || slot >= args.pool_slots) return;
    y = args.y[int64_t{slot} / kBlockTokens * args.heads + head];
    row = slot % kBlockTokens;
    head = 0;
  }
  float largest = 0.0F;
  for (const float v : values.v) largest = fmaxf(largest, fabsf(v));
  const GroupScale scale =
      group_scale(Format, reduce_lanes<kGroupLanes>(largest, Max()), args.tensor_scale);
  if (lane % kGroupLanes == 0) y.scales.scale(row, head, lane / kGroupLanes) = scale.code;
  if (padding) return;
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) codes |= e2m1_code(values.v[i], scale.step) << 4 * i;
  reinterpret_cast<uint16_t*>(y.codes.row(row) + int64_t{head} * kIndexBytes)[lane] = codes;
}

__global__ void __launch_bounds__(kIndexThreads) reorder(const __grid_constant__ ReorderArgs args) {
  const int64_t index = int64_t{blockIdx.x} * kIndexThreads + threadIdx.x;
  const int quad = static_cast<int>(index % args.to.quads());
  const int64_t vector = index / args.to.quads();
  const int64_t row = vector / args.heads, head = vector % args.heads;
  start_next_kernel();
  wait_for_previous_kernel();
  if (row >= args.rows) return;
  *reinterpret_cast<uint32_t*>(args.to.quad(row, head, quad)) =
      row < args.tokens ? *reinterpret_cast<const uint32_t*>(args.from.quad(row, head, quad)) : 0;
}

}  // namespace

Kernel<QuantizeArgs> quantize_kernel(Fp4Format format) {
  return make_kernel<QuantizeArgs>(
      format == Fp4Format::Mxfp4 ? quantize<Fp4Format::Mxfp4> : quantize<Fp4Format::Nvfp4>,
      "quantize");
}

Kernel<ReorderArgs> reorder_kernel() { return make_kernel<ReorderArgs>(reorder, "reorder"); }

}  // namespace packdot::cuda
