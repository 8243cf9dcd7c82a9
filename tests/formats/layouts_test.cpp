// The layouts that no outside vector covers, against their definitions in docs/formats.md, written
// out here element by element.
#include <algorithm>
#include <array>
#include <optional>

#include "core/floats.h"
#include "core/math.h"
#include "formats/weights.h"
#include "packdot/format.h"

namespace packdot {
namespace {

using Bytes = std::vector<std::byte>;

Bytes random_bytes(size_t count) {
  std::mt19937 random(count);
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

Bytes random_floats(DType type, int64_t count, float deviation) {
  Bytes bytes(count * size_of(type));
  const std::vector<float> values = normal_values(count, deviation);
  for (int64_t i = 0; i < count; ++i) store_float(bytes.data(), type, i, values[i]);
  return bytes;
}

int nibble(std::span<const std::byte> bytes, int64_t byte, int64_t index) {
  return (static_cast<int>(bytes[byte + index / 2]) >> (4 * (index % 2))) & 15;
}

testing::AssertionResult decodes_to(const PackedMatrix& matrix, auto weight_at) {
  std::vector<float> expected;
  for (int64_t n = 0; n < matrix.rows; ++n) {
    for (int64_t k = 0; k < matrix.cols; ++k) expected.push_back(weight_at(n, k));
  }
  return same_bits(dequantize(matrix), expected);
}

TEST(Layouts, Base3WithGroupsOf128) {
  Bytes data = random_bytes(size_t{28} * 60);
  for (size_t at = 26; at < data.size(); at += 28) data[at + 1] &= std::byte{0xBF};  // finite
  const auto trit = [](std::byte byte, int64_t n) {
    return static_cast<int>(byte) * static_cast<int>(std::lround(std::pow(3, n))) % 256 * 3 / 256;
  };
  EXPECT_TRUE(decodes_to({Format::PTQ1_0, 20, 384, data}, [&](int64_t n, int64_t k) {
    const std::byte* block = &data[28 * (3 * n + k / 128)];
    const int64_t i = k % 128;
    int digit = trit(block[i % 16], i / 16);
    if (i >= 80) digit = trit(block[16 + i % 8], (i - 80) / 8);
    if (i >= 120) digit = trit(block[24 + i % 2], (i - 120) / 2);
    return load_float(block + 26, DType::F16, 0) * static_cast<float>(digit - 1);
  }));
}

TEST(Layouts, TernaryCodeThree) {
  const auto first_weight = [](Format format, size_t scale_at) {
    Bytes block(34, std::byte{0xFF});
    store_float(&block[scale_at], DType::F16, 0, -0.5F);
    return std::vector{dequantize({format, 1, 128, block})[0]};
  };
  EXPECT_TRUE(same_bits(first_weight(Format::PQ2_0, 0), std::vector{-1.0F}));
  EXPECT_TRUE(same_bits(first_weight(Format::TQ2_0_G128, 32), std::vector{-0.0F}));
  EXPECT_TRUE(same_bits(first_weight(Format::TERNARY_SOA, 0), std::vector{-0.0F}));
}

constexpr int64_t kRows = 5;
constexpr std::array<std::pair<int, int64_t>, 5> kGroupsAndWidths = {
    {{16, 1}, {16, 48}, {32, 75}, {128, 512}, {512, 1100}}};

void check_matmul_n_bits(int group, int64_t cols, DType scale_type,
                         std::optional<DType> zero_type) {
  const int64_t groups = ceil_div(cols, group);
  const Bytes data = random_bytes(kRows * groups * group / 2);
  const Bytes scales = random_floats(scale_type, kRows * groups, 0.01F);
  Bytes zeros;
  if (zero_type == DType::U8) zeros = random_bytes(kRows * ceil_div(groups, 2));
  if (zero_type && is_float(*zero_type)) zeros = random_floats(*zero_type, kRows * groups, 5.0F);
  const PackedMatrix matrix{Format::Q4_ZP, kRows,      cols,
                            data,          scales,     zeros,
                            group,         scale_type, zero_type.value_or(DType::F32)};
  EXPECT_TRUE(decodes_to(
      matrix,
      [&](int64_t n, int64_t k) {
        const int64_t g = k / group;
        float zero = 8.0F;
        if (zero_type == DType::U8) {
          zero = static_cast<float>(nibble(zeros, n * ceil_div(groups, 2), g));
        } else if (zero_type) {
          zero = load_float(zeros.data(), *zero_type, n * groups + g);
        }
        const auto code = static_cast<float>(nibble(data, (n * groups + g) * group / 2, k % group));
        return (code - zero) * load_float(scales.data(), scale_type, n * groups + g);
      }))
      << "group " << group << ", " << cols << " columns, " << name_of(scale_type) << " scales";
}

TEST(Layouts, MatMulNBits) {
  for (const auto& [group, cols] : kGroupsAndWidths) {
    for (const DType scale_type : {DType::F16, DType::F32}) {
      check_matmul_n_bits(group, cols, scale_type, std::nullopt);
      for (const DType zero_type : {DType::U8, DType::F16, DType::F32}) {
        check_matmul_n_bits(group, cols, scale_type, zero_type);
      }
    }
  }
}

TEST(Layouts, TransposedZeroPoints) {
  for (const auto& shape : kGroupsAndWidths) {
    const int group = shape.first;
    const int64_t groups = ceil_div(shape.second, group);
    const Bytes data = random_bytes(groups * group / 8 * kRows * 4);
    const Bytes scales = random_floats(DType::F16, groups * kRows, 0.01F);
    for (const Bytes& zeros : {random_bytes(groups * kRows * 4), Bytes{}}) {
      const PackedMatrix matrix{Format::Q4_ZP_T, kRows, shape.second, data, scales, zeros, group};
      EXPECT_TRUE(decodes_to(matrix,
                             [&](int64_t n, int64_t k) {
                               const int64_t g = k / group;
                               const int64_t j = k % group;
                               const int code =
                                   nibble(data, 4 * ((g * group / 8 + j / 8) * kRows + n), j % 8);
                               const int zero =
                                   zeros.empty() ? 8 : nibble(zeros, 4 * (g * kRows + n), 0);
                               return static_cast<float>(code - zero) *
                                      load_float(scales.data(), DType::F16, g * kRows + n);
                             }))
          << "group " << group;
    }
  }
}

TEST(Layouts, Int8Rows) {
  for (const int64_t cols : {1, 64, 131}) {
    std::vector<float> values = normal_values(kRows * cols);
    std::fill_n(values.begin(), cols, 0.0F);
    Bytes data(4 * ceil_div(cols, 4) * kRows);
    const auto byte_of = [&](int64_t n, int64_t k) {
      return &data[4 * (k / 4 * kRows + n) + k % 4];
    };
    std::vector<float> scales;
    for (int64_t n = 0; n < kRows; ++n) {
      float most = 0.0F;
      for (int64_t k = 0; k < cols; ++k) most = std::max(most, std::abs(values[n * cols + k]));
      scales.push_back(most == 0.0F ? 1.0F : most / 127.0F);
      for (int64_t k = 0; k < cols; ++k) {
        *byte_of(n, k) = static_cast<std::byte>(std::lround(values[n * cols + k] / scales[n]));
      }
    }
    const PackedMatrix matrix = quantize(values, kRows, cols, Format::W8A8);
    EXPECT_TRUE(same_bytes(matrix.data, data));
    EXPECT_TRUE(same_bytes(matrix.scales, std::as_bytes(std::span(scales))));
    EXPECT_TRUE(decodes_to(matrix, [&](int64_t n, int64_t k) {
      return static_cast<float>(static_cast<int8_t>(*byte_of(n, k))) * scales[n];
    }));
  }
}

TEST(Layouts, DenseInEitherOrientation) {
  constexpr int64_t kCols = 67;
  for (const DType type : {DType::F32, DType::F16, DType::BF16}) {
    const Bytes data = random_floats(type, kRows * kCols, 1.0F);
    PackedMatrix matrix{parse_format(name_of(type)), kRows, kCols, data};
    EXPECT_TRUE(decodes_to(matrix, [&](int64_t n, int64_t k) {
      return load_float(data.data(), type, n * kCols + k);
    }));
    matrix.transposed = true;
    EXPECT_TRUE(decodes_to(matrix, [&](int64_t n, int64_t k) {
      return load_float(data.data(), type, k * kRows + n);
    }));
  }
}

TEST(Layouts, Q8KSumsItsCodes) {
  const PackedMatrix matrix = random_matrix(Format::Q8_K, 1, 256, 1);
  for (size_t j = 0; j < 16; ++j) {
    int sum = 0;
    for (const std::byte code : matrix.data.subspan(4 + 16 * j, 16))
      sum += static_cast<int8_t>(code);
    EXPECT_EQ(load_unaligned<int16_t>(&matrix.data[260 + 2 * j]), sum);
  }
}

}  // namespace
}  // namespace packdot
