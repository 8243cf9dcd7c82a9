// The ops that read and write a residual: after a norm, and as several streams.
#include <cmath>

#include "backends/cpu/kernels.h"

PACKDOT_SIMD_BEGIN

void reserve(const NormAdd& op, Workspace& workspace) { workspace.own<float>(2 * op.x.cols); }

void run(const NormAdd& op, Worker& worker, Workspace& workspace) {
  const int64_t size = op.x.cols;
  auto* const memory = workspace.own<float>(2 * size);
  const Row t = row_of(memory, size), other = row_of(memory + size, size);
  for (const int64_t m : worker.share(op.x.rows)) {
    if (op.z) {
      normalize(row_of(op.x, m), op.x_norm, t);
      normalize(row_of(op.z, m), op.z_norm, other);
      for (int64_t i = 0; i < size; i += kLanes) t.set(i, t.get(i) + other.get(i));
    }
    normalize(op.z ? t : row_of(op.x, m), op.norm, t);
    const Row residual = row_of(op.residual, m), y = row_of(op.y, m);
    for (int64_t i = 0; i < size; i += kLanes)
      y.set(i, splat(op.scale) * (residual.get(i) + t.get(i)));
  }
}

void run(const MixStreams& op, Worker& worker) {
  const int64_t size = op.y.cols;
  const Floats share = splat(static_cast<float>(size) / static_cast<float>(op.x.cols));
  for (const int64_t m : worker.share(op.x.rows)) {
    const Row x = row_of(op.x, m), gates = row_of(op.gates, m), y = row_of(op.y, m);
    for (int64_t i = 0; i < size; i += kLanes) {
      Floats sum = splat(0);
      for (int64_t at = i; at < x.size; at += size)
        sum = sum + times_sigmoid(x.get(at), gates.get(at));
      y.set(i, sum * share);
    }
  }
}

void run(const AddToStreams& op, Worker& worker) {
  const int64_t size = op.x.cols;
  for (const int64_t m : worker.share(op.x.rows)) {
    const Row x = row_of(op.x, m);
    for (int64_t first = 0; first < op.y.cols; first += size) {
      Floats gate = splat(op.scale);
      if (op.gates)
        gate = times_sigmoid(gate, splat(load_float(op.gates.row(m), op.gates.type, first / size)));
      const Row y = row_of(op.y, m).slice(first, size);
      for (int64_t i = 0; i < size; i += kLanes) {
        const Floats residual = op.residual ? row_of(op.residual, m).get(first + i) : splat(0);
        y.set(i, hn::MulAdd(gate, x.get(i), residual));
      }
    }
  }
}

void run(const MatchStreams& op, Worker& worker) {
  const int64_t size = op.x.cols / op.y.cols;
  for (const int64_t m : worker.share(op.x.rows)) {
    for (int64_t s = 0; s < op.y.cols; ++s) {
      const Row x = row_of(op.x, m).slice(s * size, size),
                z = row_of(op.z, m).slice(s * size, size);
      Floats sum = splat(0);
      for (int64_t i = 0; i < size; i += kLanes) sum = hn::MulAdd(x.get(i), z.get(i), sum);
      const float a = sum_of(sum) / std::sqrt(static_cast<float>(size));
      const float root = std::sqrt(std::max(std::abs(a), MatchStreams::kLeast));
      store_float(op.y.row(m), op.y.type, s, a == 0 ? 0 : std::copysign(root, a));
    }
  }
}

PACKDOT_SIMD_END
