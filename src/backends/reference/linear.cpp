#include <algorithm>

#include "backends/reference/kernels.h"
#include "core/parallel.h"

namespace packdot::reference {
namespace {

using Rows = std::vector<std::vector<double>>;

PackedMatrix copy_of(PackedMatrix matrix) {
  auto bytes = std::make_shared<std::vector<std::byte>>(matrix.nbytes());
  std::byte* next = bytes->data();
  for (auto* array : {&matrix.data, &matrix.scales, &matrix.zeros}) {
    std::ranges::copy(*array, next);
    *array = {next, array->size()};
    next += array->size();
  }
  matrix.owner = std::move(bytes);
  return matrix;
}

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

std::vector<float> weight_row(const Matrix& matrix, int64_t row) {
  const MatrixSegment& segment = segment_of(matrix, row);
  UnpackedRow unpacked(segment.layout, matrix.cols());
  static_cast<const PackedWeights&>(*segment.weights)
      .source.unpack(row - segment.first_row, unpacked);
  std::vector<float> weights(matrix.cols());
  decode_row(segment.layout, unpacked, weights);
  return weights;
}

bool quantizes_input(const MatrixSegment& segment) {
  return segment.layout.scheme == SchemeId::W8A8;
}

/// The int8 rounding is part of what W8A8 means, so it is done in f32 as that format defines it.
std::vector<double> rounded_to_int8(std::vector<double> row) {
  float largest = 0;
  for (const double value : row) largest = std::max(largest, std::abs(static_cast<float>(value)));
  if (largest == 0) return row;
  const double step = largest / 127;
  for (double& value : row) {
    const float code = std::round(static_cast<float>(value) * 127 / largest);
    value = std::clamp(code, -127.0F, 127.0F) * step;
  }
  return row;
}

}  // namespace

std::unique_ptr<const Weights> load(const RowSource& source) {
  std::vector<PackedMatrix> parts;
  for (const PackedMatrix& part : source.parts()) parts.push_back(copy_of(part));
  return std::make_unique<PackedWeights>(std::move(parts));
}

void run(const Linear& op, int threads) {
  const bool any_int8 = std::ranges::any_of(op.weights.data().segments, quantizes_input);
  Rows x;
  Rows x_int8;
  for (int64_t m = 0; m < op.x.rows; ++m) {
    normalize(x.emplace_back(get_row(op.x, m)), op.norm);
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
      if (op.swiglu) std::ranges::transform(t, column(op.y.cols + n), t.begin(), swiglu);
      const double gate = op.gate ? get(op.gate, 0, n) : 1;
      for (int64_t m = 0; m < op.y.rows; ++m) {
        set(op.y, m, n, (op.residual ? get(op.residual, m, n) : 0) + gate * t[m]);
      }
    }
  });
}

void run(const Embed& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    const int64_t id = index_at(op.ids, m);
    const bool known = id >= 0 && id < op.table.rows();
    set_row(op.y, m, known ? weight_row(op.table, id) : std::vector<float>(op.y.cols));
  }
}

}  // namespace packdot::reference
