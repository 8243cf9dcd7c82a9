// Compiled without fused multiply-adds, which would change the bytes of a page.
#include "backends/cuda/kernels/encode_low_rank.cuh"
#include "backends/cuda/kernels/encode_lut.cuh"
#include "backends/cuda/kernels/encode_scaled.cuh"

namespace packdot::cuda {
namespace {

/// A page of NaN gets the widest bounds, so that no shortlist passes it over.
PACKDOT_DEVICE void store_bounds(const PagePool& pool, const std::byte* keys, const Rows& bounds,
                                 int64_t row, bool finite) {
  for (int channel = threadIdx.x; channel < pool.head_size; channel += CompressArgs::kThreads) {
    float least = INFINITY, greatest = -INFINITY;
#pragma unroll 16
    for (int token = 0; token < 1 << pool.page_shift; ++token) {
      const float key = load_element(keys, DType::F16, token * pool.head_size + channel);
      least = fminf(least, key), greatest = fmaxf(greatest, key);
    }
    store_element(bounds, row, channel, finite ? least : -kF16Max);
    store_element(bounds, row, pool.head_size + channel, finite ? greatest : kF16Max);
  }
}

__global__ void __launch_bounds__(CompressArgs::kThreads, 2)
    compress(const __grid_constant__ CompressArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  const PagePool& pool = args.pool;
  auto* scratch = reinterpret_cast<float*>(args.scratch ? args.scratch.row(blockIdx.x) : shared);
  start_next_kernel();
  wait_for_previous_kernel();
  for (int64_t task = blockIdx.x; task < args.tasks; task += gridDim.x) {
    const bool keys = task % 2 == 0;
    const auto head = static_cast<int>(task / 2 % pool.kv_heads);
    const int64_t index = task / 2 / pool.kv_heads;
    const int64_t target = args.targets[index];
    const KeyRows rows = pool.rows(args.sources[index], head, 0, 1);
    if (rows.count == 0 || target < 0 || target >= args.pages) continue;

    const std::byte* source = (keys ? pool.keys : pool.values).row(rows.first);
    const int64_t row = target * pool.kv_heads + head;
    const CompressSide& side = args.sides[task % 2];
    const PageWriter page(side, side.pages.row(row), scratch);
    const bool finite = page.load(source);
    if (keys && args.bounds) store_bounds(pool, source, args.bounds, row, finite);
    if (!finite) continue;
    switch (side.layout.format.mode) {
      case PageMode::Escape: encode_escape(page); break;
      case PageMode::Affine: encode_affine(page); break;
      case PageMode::Turbo3: encode_turbo3(page); break;
      case PageMode::Lut: encode_lut(page); break;
      default: encode_low_rank(page);
    }
  }
}

}  // namespace

Kernel<CompressArgs> compress_kernel() { return make_kernel<CompressArgs>(compress, "compress"); }

}  // namespace packdot::cuda
