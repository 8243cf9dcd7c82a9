#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/kernels.h"
#include "ops/op.h"
#include "ops/sample.h"

PACKDOT_SIMD_BEGIN

namespace {

/// Σ (value - centre)^kPower, in two levels, which keeps the rounding error of a long row small.
template <int kPower>
float sum_of_powers(Row row, float centre = 0) {
  constexpr int64_t kPart = 32 * kLanes;
  Floats total = splat(0);
  for (int64_t first = 0; first < row.size; first += kPart) {
    Floats part = splat(0);
    for (int64_t i = first; i < std::min(first + kPart, row.size); i += kLanes) {
      const Floats values = row.get(i, centre) - splat(centre);
      part = kPower == 1 ? part + values : hn::MulAdd(values, values, part);
    }
    total = total + part;
  }
  return sum_of(total);
}

int32_t first_largest(Row row) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  Floats best = splat(-HUGE_VALF);
  for (int64_t i = 0; i < row.size; i += kLanes) {
    const Floats values = row.get(i, kNan);
    best = hn::IfThenElse(values > best, values, best);
  }
  // Not max_of: when emulated, it gives a finite number for lanes that are all -inf.
  float lanes[kLanes];
  store(best, lanes);
  best = splat(*std::max_element(lanes, lanes + kLanes));
  for (int64_t i = 0; i < row.size; i += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kF32, row.get(i, kNan) == best);
    if (lane >= 0) return static_cast<int32_t>(i + lane);
  }
  return 0;
}

bool is_finite(Row row) {
  Floats sum = splat(0);  // zero times anything else is NaN
  for (int64_t i = 0; i < row.size; i += kLanes) sum = hn::MulAdd(row.get(i), splat(0), sum);
  return sum_of(sum) == 0;
}

}  // namespace

void copy(Row from, Row to) {
  if (from.type == DType::F32 && to.type == DType::F32) {
    std::memmove(to.data, from.data, from.size * sizeof(float));
    return;
  }
  for (int64_t i = 0; i < from.size; i += kLanes) to.set(i, from.get(i));
}

void clear(Row row) { std::memset(row.data, 0, row.size * size_of(row.type)); }

void normalize(Row from, const Norm& norm, Row to) {
  if (!norm.weight) return copy(from, to);
  const Floats scale = splat(1 / std::sqrt(sum_of_powers<2>(from) / from.size + norm.eps));
  const Row weight = row_of(norm.weight, 0);
  for (int64_t i = 0; i < from.size; i += kLanes) to.set(i, from.get(i) * scale * weight.get(i));
}

void modulate(Row row, const Modulation& modulation) {
  const float mean = sum_of_powers<1>(row) / row.size;
  const Floats factor =
      splat(1 / std::sqrt(sum_of_powers<2>(row, mean) / row.size + modulation.eps));
  const Row scale = row_of(modulation.scale, 0);
  const Row shift = row_of(modulation.shift, 0);
  for (int64_t i = 0; i < row.size; i += kLanes) {
    const Floats normed = (row.get(i) - splat(mean)) * factor;
    row.set(i, hn::MulAdd(normed, splat(1) + scale.get(i), shift.get(i)));
  }
}

void apply_signs(Row row, const Tensor& signs) {
  for (int64_t i = 0; signs && i < row.size; i += kLanes)
    row.set(i, row.get(i) * row_of(signs, 0).get(i));
}

void run(const RmsNorm& op, Worker& worker) {
  const Tensor& weight = op.norm.weight;
  const int64_t size = weight.cols;
  for (const int64_t m : worker.share(op.x.rows)) {
    for (int64_t first = 0; first < op.x.cols; first += size) {
      const Norm own = {weight.slice_rows(first / size % weight.rows, 1), op.norm.eps};
      normalize(row_of(op.x, m).slice(first, size), own, row_of(op.y, m).slice(first, size));
    }
  }
}

void run(const SwiGlu& op, Worker& worker) {
  const ActivationTerms terms(op.activation);
  for (const int64_t m : worker.share(op.x.rows)) {
    const Row y = row_of(op.y, m);
    const Row gate = row_of(gates_of(op), m);
    const Row up = row_of(ups_of(op), m);
    for (int64_t i = 0; i < y.size; i += kLanes) y.set(i, activate(terms, gate.get(i), up.get(i)));
  }
}

void run(const SoftCap& op, Worker& worker) {
  const Floats one = splat(1);
  for (const int64_t m : worker.share(op.x.rows)) {
    const Row x = row_of(op.x, m);
    const Row y = row_of(op.y, m);
    for (int64_t i = 0; i < y.size; i += kLanes) {
      const Floats value = x.get(i);
      const Floats small = exp_nonpositive(hn::Abs(value) * splat(-2 / op.cap));
      const Floats capped = hn::CopySignToAbs(splat(op.cap) * (one - small) / (one + small), value);
      y.set(i, hn::MulAdd(value, splat(0), capped));  // zero times an infinity is NaN
    }
  }
}

void run(const SigmoidGate& op, Worker& worker) {
  for (const int64_t m : worker.share(op.x.rows)) {
    const Row x = row_of(op.x, m);
    const Row gate = row_of(op.gate, m);
    const Row y = row_of(op.y, m);
    for (int64_t i = 0; i < y.size; i += kLanes) y.set(i, times_sigmoid(x.get(i), gate.get(i)));
  }
}

void run(const WeightedSum& op, Worker& worker) {
  for (const int64_t m : worker.share(op.y.rows)) {
    const Row x = row_of(op.x, m);
    const Row y = row_of(op.y, m);
    for (int64_t i = 0; i < y.size; i += kLanes) {
      const Floats first = x.get(i) * splat(op.a);
      y.set(i, op.z ? hn::MulAdd(row_of(op.z, m).get(i), splat(op.b), first) : first);
    }
  }
}

void run(const GatherRows& op, Worker& worker) {
  for (const int64_t m : worker.share(op.y.rows)) {
    const int32_t index = op.indices.row<int32_t>(0)[m];
    if (index >= 0 && index < op.x.rows) {
      copy(row_of(op.x, index), row_of(op.y, m));
    } else {
      clear(row_of(op.y, m));
    }
  }
}

void run(const GatherCols& op, Worker& worker) {
  const int64_t each = op.orders ? op.orders.cols : 1;
  for (const int64_t row : worker.share(op.y.rows)) {
    const int32_t order = op.orders ? op.orders.row<int32_t>(row / each)[row % each] : 0;
    const bool known = order >= 0 && order < op.columns.rows;
    const int32_t* const columns = op.columns.row<int32_t>(known ? order : 0);
    const std::byte* const from = op.x.row(row / each);
    std::byte* const to = op.y.row(row);
    for (int64_t c = 0; c < op.y.cols; ++c) {
      const bool inside = known && columns[c] >= 0 && columns[c] < op.x.cols;
      store_float(to, op.y.type, c, inside ? load_float(from, op.x.type, columns[c]) : 0);
    }
  }
}

void run(const Argmax& op, Worker& worker) {
  for (const int64_t m : worker.share(op.x.rows)) {
    const Row row = row_of(op.x, m);
    op.indices.row<int32_t>(0)[m] = op.finite && !is_finite(row) ? -1 : first_largest(row);
  }
}

void reserve(const Sample& op, Workspace& workspace) {
  workspace.own<float>(op.x.cols);
  workspace.own<uint64_t>(op.x.cols);
}

void run(const Sample& op, Worker& worker, Workspace& workspace) {
  auto* const changed = workspace.own<float>(op.x.cols);
  auto* const keys = workspace.own<uint64_t>(op.x.cols);
  for (const int64_t m : worker.share(op.x.rows)) sample_row(op, m, changed, keys);
}

PACKDOT_SIMD_END
