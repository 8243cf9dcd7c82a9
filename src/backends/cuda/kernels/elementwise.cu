#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/elementwise.h"

namespace packdot::cuda {
namespace {

/// Like Max, but NaN wins, so that quantising does not hide it.
struct MaxMagnitude {
  PACKDOT_DEVICE float operator()(float a, float b) const {
    return __uint_as_float(max(__float_as_uint(a) & 0x7FFFFFFF, __float_as_uint(b) & 0x7FFFFFFF));
  }
};

constexpr int kRun = NormArgs::kRun;

/// Stores integers in the order of Operand::Bytes.
PACKDOT_DEVICE void store_bytes(std::byte* to, const Floats<kRun>& integers) {
  // Adding 1.5 · 2^23 leaves an integer's two's complement in the low bits.
  const auto bits = [&](int i) { return __float_as_uint(integers.v[i] + 12582912.0F); };
  const auto pair = [&](int i) { return __byte_perm(bits(i), bits(i + 1), 0x40); };
  const auto word = [&](int i) { return __byte_perm(pair(2 * i), pair(2 * i + 8), 0x5410); };
  *reinterpret_cast<uint4*>(to) = {word(0), word(1), word(2), word(3)};
}

__global__ void __launch_bounds__(NormArgs::kMostThreads)
    norm(const __grid_constant__ NormArgs args) {
  const int64_t row = blockIdx.x / args.vectors_per_row;
  const int64_t start = blockIdx.x % args.vectors_per_row * args.length;
  const int64_t own = kRun * threadIdx.x;
  const int64_t step = kRun * blockDim.x;
  start_next_kernel();
  if (args.weight && own < args.length) {
    prefetch_to_l2(args.weight.data + own * size_of(args.weight.type));
  }
  wait_for_previous_kernel();

  // A thread's first run stays in registers; a longer vector is read again in each pass.
  float squares = 0.0F;
  const auto weighted = [&](int64_t i) {
    auto x = load_floats<kRun>(args.x, row, start + i, args.length - i);
    if (!args.weight) return x;
    const auto weight = load_floats<kRun>(args.weight, 0, i, args.length - i);
#pragma unroll
    for (int j = 0; j < kRun; ++j) squares = fmaf(x.v[j], x.v[j], squares), x.v[j] *= weight.v[j];
    return x;
  };
  const Floats<kRun> kept = weighted(own);

  float inverse_rms = 1.0F;
  if (args.weight) {
    for (int64_t i = own + step; i < args.length; i += step) weighted(i);
    inverse_rms = rsqrtf(reduce_block(squares, Sum()) / static_cast<float>(args.length) + args.eps);
  }
  const auto normed = [&](int64_t i) {
    Floats<kRun> x = i == own ? kept : weighted(i);
    for (float& v : x.v) v *= inverse_rms;
    return x;
  };

  const bool quantizes = args.operand == Operand::Int8 || args.operand == Operand::Bytes;
  float divisor = 1.0F;
  if (args.scales) {
    float largest = 0.0F;
    for (int64_t i = own; i < args.length; i += step) {
      for (const float v : normed(i).v) largest = MaxMagnitude()(largest, v);
    }
    largest = reduce_block(largest, MaxMagnitude());
    divisor = !quantizes ? f16_range_divisor(largest) : largest == 0.0F ? 127.0F : largest;
    if (threadIdx.x == 0) {
      args.scales[blockIdx.x] = !isfinite(largest) ? NAN : quantizes ? divisor / 127.0F : divisor;
    }
  }

  for (int64_t i = own; i < args.padded_length; i += step) {
    auto y = normed(i);
    if (args.scales) {
      for (float& v : y.v) v = quantizes ? roundf(v * 127.0F / divisor) : v / divisor;
    }
    if (args.operand == Operand::Bytes) {
      store_bytes(args.y.row(row) + i, y);
    } else {
      store_floats(args.y, row, start + i, args.padded_length - i, y);
    }
  }
}

/// Stores `compute(row, col, count)` in this thread's quad of y.
template <class Compute>
PACKDOT_DEVICE void map_quads(const RowMapArgs& args, Compute compute) {
  start_next_kernel();
  wait_for_previous_kernel();
  const int64_t quads = (args.cols + 3) / 4;
  const int64_t index = int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x;
  const int64_t row = index / quads;
  const int64_t col = index % quads * 4;
  if (row >= args.rows) return;
  store_floats(args.y, row, col, args.cols - col, compute(row, col, args.cols - col));
}

__global__ void swiglu(const __grid_constant__ RowMapArgs args) {
  map_quads(args, [&](int64_t row, int64_t col, int64_t count) {
    Quad gate = load_floats(args.x, row, col, count);
    const Quad up = load_floats(args.x, row, args.cols + col, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) gate.v[i] = silu(gate.v[i]) * up.v[i];
    return gate;
  });
}

__global__ void gather(const __grid_constant__ RowMapArgs args) {
  map_quads(args, [&](int64_t row, int64_t col, int64_t count) {
    const int index = args.indices[row];
    return index >= 0 && index < args.x_rows ? load_floats(args.x, index, col, count) : Quad{};
  });
}

}  // namespace

Kernel<NormArgs> norm_kernel() { return make_kernel<NormArgs>(norm, "norm"); }
Kernel<RowMapArgs> swiglu_kernel() { return make_kernel<RowMapArgs>(swiglu, "swiglu"); }
Kernel<RowMapArgs> gather_kernel() { return make_kernel<RowMapArgs>(gather, "gather"); }

}  // namespace packdot::cuda
