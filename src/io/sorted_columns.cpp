#include "io/sorted_columns.h"

#include <numeric>

#include "core/floats.h"
#include "formats/codec.h"

namespace packdot {
namespace {

PackedMatrix in_plain_order(const SortedMatrix& sorted) {
  const int64_t rows = sorted.matrix.rows, cols = sorted.matrix.cols;
  const int64_t expert_rows = rows / (std::ssize(sorted.columns) / cols);
  return build_matrix({Format::F32, rows, cols}, 0, [&](Layout) -> RowMaker {
    return [&, values = std::vector<float>(cols)](int64_t row, UnpackedRow& out) mutable {
      dequantize_row(sorted.matrix, row, values);
      const int32_t* const columns = &sorted.columns[row / expert_rows * cols];
      for (int64_t c = 0; c < cols; ++c)
        store_unaligned(&out.codes[columns[c] * sizeof(float)], values[c]);
    };
  });
}

}  // namespace

CheckpointTensor with_sorted_columns(CheckpointTensor tensor, std::function<SortedMatrix()> read) {
  tensor.read = [read] { return in_plain_order(read()); };
  tensor.read_sorted = std::move(read);
  return tensor;
}

SortedMatrix read_with_columns(const CheckpointTensor& tensor) {
  if (tensor.read_sorted) return tensor.read_sorted();
  SortedMatrix plain = {tensor.read()};
  plain.columns.resize(plain.matrix.cols);
  std::iota(plain.columns.begin(), plain.columns.end(), 0);
  return plain;
}

}  // namespace packdot
