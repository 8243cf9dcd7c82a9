#include <algorithm>
#include <bit>

#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "formats/catalog.h"
#include "ops/op.h"

namespace packdot::reference {
namespace {

using Rows = std::vector<std::vector<double>>;

/// The file's own bytes, decoded a row at a time.
struct PackedWeights final : Weights {
  explicit PackedWeights(std::vector<PackedMatrix> parts) : source(std::move(parts)) {}

  size_t nbytes() const override {
    size_t bytes = 0;
    for (const PackedMatrix& part : source.parts()) bytes += part.nbytes();
    return bytes;
  }

  RowSource source;
};

const MatrixSegment& segment_of(const Matrix& matrix, int64_t row) {
  return *std::ranges::find_if(matrix.data().segments, [&](const MatrixSegment& segment) {
    return row < segment.first_row + segment.rows;
  });
}

bool quantizes_input(const MatrixSegment& segment) {
  return segment.layout.scheme == SchemeId::W8A8;
}

float largest_of(std::span<const double> values) {
  float largest = 0;
  for (const double value : values)
    largest = std::max(largest, std::abs(static_cast<float>(value)));
  return largest;
}

/// The int8 rounding is part of what W8A8 means, so it is done in f32 as that format defines it.
std::vector<double> rounded_to_int8(std::vector<double> row) {
  const float largest = largest_of(row);
  if (largest == 0) return row;
  const double step = largest / 127;
  for (double& value : row) {
    const float code = std::round(static_cast<float>(value) * 127 / largest);
    value = std::clamp(code, -127.0F, 127.0F) * step;
  }
  return row;
}

void round_groups_to_int8(std::span<double> row) {
  for (size_t first = 0; first < row.size(); first += kActivationGroup) {
    const auto group = row.subspan(first, std::min<size_t>(kActivationGroup, row.size() - first));
    const float largest = largest_of(group);
    if (largest == 0) continue;
    for (double& value : group) value = std::nearbyint(value * 127 / largest) * largest / 127;
  }
}

void modulate(std::span<double> row, const Modulation& modulation) {
  const Moments moments(row);
  const double factor = 1 / std::sqrt(moments.variance + modulation.eps);
  for (int64_t k = 0; k < std::ssize(row); ++k) {
    row[k] = (row[k] - moments.mean) * factor * (1 + get(modulation.scale, 0, k)) +
             get(modulation.shift, 0, k);
  }
}

std::vector<double> rotated(const std::vector<double>& row, size_t run) {
  std::vector<double> result(row.size());
  for (size_t k = 0; k < row.size(); ++k) {
    for (size_t j = 0; j < run; ++j) {
      const int sign = std::popcount(k & j) % 2 == 0 ? 1 : -1;
      result[k] += sign * row[k - k % run + j] / std::sqrt(run);
    }
  }
  return result;
}

std::vector<double> with_signs(std::vector<double> row, const Tensor& signs) {
  for (int64_t k = 0; signs && k < signs.cols; ++k) row[k] *= get(signs, 0, k);
  return row;
}

/// A token as the weights see it, but for the rounding that W8A8 implies.
std::vector<double> input_row(const Linear& op, int64_t m) {
  std::vector<double> row = get_row(op.x, m);
  normalize(row, op.norm);
  if (op.modulation.scale) modulate(row, op.modulation);
  if (op.rotation > 0) row = rotated(with_signs(row, op.signs), op.rotation);
  if (op.activations == Activations::Int8Groups) round_groups_to_int8(row);
  return op.activations == Activations::Int8Rows ? rounded_to_int8(row) : row;
}

}  // namespace

std::unique_ptr<const Weights> load(const RowSource& source) {
  std::vector<PackedMatrix> parts;
  for (const PackedMatrix& part : source.parts()) {
    // The other back ends check as they repack.
    if (source.values() == RowSource::Values::Finite) check_finite(part, 1);
    parts.push_back(owning_copy(part));
  }
  return std::make_unique<PackedWeights>(std::move(parts));
}

RowReader read(const Weights& weights) {
  const RowSource& source = static_cast<const PackedWeights&>(weights).source;
  return [&source](int64_t row, UnpackedRow& out) { source.unpack(row, out); };
}

std::vector<float> weight_row(const Matrix& matrix, int64_t row) {
  const MatrixSegment& segment = segment_of(matrix, row);
  UnpackedRow unpacked(segment.layout, matrix.cols());
  static_cast<const PackedWeights&>(*segment.weights)
      .source.unpack(row - segment.first_row, unpacked);
  std::vector<float> weights(matrix.cols());
  decode_row(segment.layout, unpacked, weights);
  return weights;
}

std::vector<double> as_input_of(const Matrix& matrix, int64_t row, std::vector<double> input) {
  return quantizes_input(segment_of(matrix, row)) ? rounded_to_int8(std::move(input)) : input;
}

void run(const Linear& op, int threads) {
  const bool any_int8 = std::ranges::any_of(op.weights.data().segments, quantizes_input);
  Rows x;
  Rows x_int8;
  for (int64_t m = 0; m < op.x.rows; ++m) {
    x.push_back(input_row(op, m));
    if (any_int8) x_int8.push_back(rounded_to_int8(x.back()));
  }

  const auto column = [&](int64_t n) {
    const std::vector<float> weights = weight_row(op.weights, n);
    const double bias = op.bias ? get(op.bias, 0, n) : 0;
    std::vector<double> sums;
    for (const auto& row : quantizes_input(segment_of(op.weights, n)) ? x_int8 : x) {
      sums.push_back(dot(row, weights) + bias);
    }
    return sums;
  };

  parallel_for(op.y.cols, 64, threads, [&](int64_t first, int64_t end) {
    for (int64_t n = first; n < end; ++n) {
      std::vector<double> t = column(n);
      if (op.swiglu) {
        std::ranges::transform(t, column(op.y.cols + n), t.begin(),
                               std::bind_front(activate, op.activation));
      }
      const double gate = op.gate ? get(op.gate, 0, n) : 1;
      for (int64_t m = 0; m < op.y.rows; ++m) {
        set(op.y, m, n, (op.residual ? get(op.residual, m, n) : 0) + gate * t[m]);
      }
    }
  });
}

void run(const TransposedLinear& op, int threads) {
  Rows sums(op.x.rows, std::vector<double>(op.y.cols));
  parallel_for(op.x.rows, 16, threads, [&](int64_t first, int64_t end) {
    for (int64_t n = 0; n < op.x.cols; ++n) {
      const std::vector<float> weights = weight_row(op.weights, n);
      for (int64_t m = first; m < end; ++m)
        add_scaled(sums[m].data(), get(op.x, m, n), weights.data(), weights.size());
    }
    for (int64_t m = first; m < end; ++m) set_row(op.y, m, sums[m]);
  });
}

void run(const Embed& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    const int64_t id = index_at(op.ids, m);
    const bool known = id >= 0 && id < op.table.rows();
    std::vector<double> row(op.y.cols);
    if (known) std::ranges::copy(weight_row(op.table, id), row.begin());
    set_row(op.y, m, op.rotation > 0 ? with_signs(rotated(row, op.rotation), op.signs) : row);
  }
}

}  // namespace packdot::reference
