#include "backends/cuda/kernels/elementwise.cuh"

namespace packdot::cuda {
namespace {

__global__ void swiglu(const __grid_constant__ RowMapArgs args) {
  map_quads(args, [&](int64_t row, int64_t col, int64_t count) {
    Quad gate = load_floats(args.x, row, col, count);
    const Quad up = load_floats(args.z, row, col, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) gate.v[i] = activate(args.activation, gate.v[i], up.v[i]);
    return gate;
  });
}

__global__ void soft_cap(const __grid_constant__ RowMapArgs args) {
  map_quads(args, [&](int64_t row, int64_t col, int64_t count) {
    Quad y = load_floats(args.x, row, col, count);
    for (float& v : y.v) v = isinf(v) ? NAN : args.a * tanhf(v / args.a);
    return y;
  });
}

__global__ void sigmoid_gate(const __grid_constant__ RowMapArgs args) {
  map_quads(args, [&](int64_t row, int64_t col, int64_t count) {
    Quad y = load_floats(args.x, row, col, count);
    const Quad gate = load_floats(args.z, row, col, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) y.v[i] *= sigmoid(gate.v[i]);
    return y;
  });
}

__global__ void gather(const __grid_constant__ RowMapArgs args) {
  map_quads(args, [&](int64_t row, int64_t col, int64_t count) {
    const int index = args.indices[row];
    return index >= 0 && index < args.x_rows ? load_floats(args.x, index, col, count) : Quad{};
  });
}

__global__ void gather_cols(const __grid_constant__ GatherColsArgs args) {
  const auto index_at = [](const Rows& indices, int64_t row, int64_t col) {
    return reinterpret_cast<const int32_t*>(indices.row(row))[col];
  };
  map_quads(args.map, [&](int64_t row, int64_t col, int64_t count) {
    const Rows& x = args.map.x;
    const int order = args.orders ? index_at(args.orders, row / args.each, row % args.each) : 0;
    Quad y = {};
    if (order < 0 || order >= args.order_count) return y;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int from = i < count ? index_at(args.columns, order, col + i) : -1;
      if (from >= 0 && from < args.x_cols)
        y.v[i] = load_element(x.row(row / args.each), x.type, from);
    }
    return y;
  });
}

__global__ void weighted_sum(const __grid_constant__ RowMapArgs args) {
  map_quads(args, [&](int64_t row, int64_t col, int64_t count) {
    Quad y = load_floats(args.x, row, col, count);
    for (float& v : y.v) v *= args.a;
    if (!args.z) return y;
    const Quad z = load_floats(args.z, row, col, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) y.v[i] = fmaf(args.b, z.v[i], y.v[i]);
    return y;
  });
}

}  // namespace

Kernel<RowMapArgs> swiglu_kernel() { return make_kernel<RowMapArgs>(swiglu, "swiglu"); }
Kernel<RowMapArgs> soft_cap_kernel() { return make_kernel<RowMapArgs>(soft_cap, "soft_cap"); }
Kernel<RowMapArgs> sigmoid_gate_kernel() {
  return make_kernel<RowMapArgs>(sigmoid_gate, "sigmoid_gate");
}
Kernel<RowMapArgs> gather_kernel() { return make_kernel<RowMapArgs>(gather, "gather"); }
Kernel<GatherColsArgs> gather_cols_kernel() {
  return make_kernel<GatherColsArgs>(gather_cols, "gather_cols");
}
Kernel<RowMapArgs> weighted_sum_kernel() {
  return make_kernel<RowMapArgs>(weighted_sum, "weighted_sum");
}

}  // namespace packdot::cuda
