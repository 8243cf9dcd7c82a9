#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "support/matrices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

std::vector<PackedMatrix> scaled_matrices() {
  std::vector<PackedMatrix> all = matrices_of_every_kind(7);
  for (PackedMatrix& matrix : all) matrix.multiplier = 0.3F;
  return all;
}

TEST(Slices, RowsAreCutStackedAndGatheredWithoutLoss) {
  for (const PackedMatrix& matrix : scaled_matrices()) {
    SCOPED_TRACE(format_info(matrix.format).name);
    std::vector<float> expected = dequantize(matrix);
    std::rotate(expected.begin(), expected.begin() + 3 * matrix.cols, expected.end());
    EXPECT_EQ(
        dequantize(stack_rows(std::array{slice_rows(matrix, 3, 4), slice_rows(matrix, 0, 3)})),
        expected);
    EXPECT_EQ(dequantize(gather_rows(matrix, std::vector<int64_t>{3, 4, 5, 6, 0, 1, 2})), expected);
  }
}

TEST(Slices, ColumnsAreCutWithoutLoss) {
  for (const PackedMatrix& matrix : scaled_matrices()) {
    SCOPED_TRACE(format_info(matrix.format).name);
    const std::vector<float> all = dequantize(matrix);
    const int64_t step = column_step(matrix);
    for (const int64_t count : {step, matrix.cols - step}) {
      std::vector<float> expected;
      for (auto row = all.begin(); row != all.end(); row += matrix.cols) {
        expected.insert(expected.end(), row + step, row + step + count);
      }
      EXPECT_EQ(dequantize(slice_cols(matrix, step, count)), expected);
    }
  }
}

TEST(Slices, RefusalsNameTheCut) {
  const PackedMatrix matrix = random_matrix(Format::Q4_K, 4, 512, 1);
  EXPECT_TRUE(refuses([&] { slice_cols(matrix, 0, 128); }, "multiples of 256 columns, not at 128"));
  EXPECT_TRUE(refuses([&] { slice_cols(matrix, 256, 512); }, "512 columns from 256 on"));
  EXPECT_TRUE(refuses([&] { slice_rows(matrix, 1, 4); }, "4 rows from 1 on"));
  EXPECT_TRUE(refuses([&] { gather_rows(matrix, std::vector<int64_t>{4}); }, "row 4 is outside"));
  EXPECT_TRUE(refuses([&] { stack_rows({}); }, "no matrices"));
  const PackedMatrix other = random_matrix(Format::Q6_K, 4, 512, 1);
  EXPECT_TRUE(refuses([&] { stack_rows(std::array{matrix, other}); }, "different types"));
}

}  // namespace
}  // namespace packdot
