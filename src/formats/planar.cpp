#include "formats/planar.h"

#include <bit>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"
#include "core/math.h"
#include "formats/wiring.h"

namespace packdot {
namespace {

using Word = std::array<uint8_t, 4>;

/// Where word `index` of `row` lies in an array of words stored as [words in a row][rows].
int64_t transposed_word(const PackedMatrix& matrix, int64_t row, int64_t index) {
  return 4 * (index * matrix.rows + row);
}

template <SchemeId kScheme>
struct Dense {
  static constexpr int kElements = 1;
  static constexpr int kBytes = scheme_of(kScheme).bits / 8;

  static Layout layout(const PackedMatrix& /*matrix*/) {
    return {kScheme, scheme_of(kScheme).granule};
  }

  static PackedSizes sizes(const PackedMatrix& matrix) {
    return {.data = static_cast<uint64_t>(matrix.rows * matrix.cols * kBytes)};
  }

  static void unpack(const PackedMatrix& matrix, int64_t row, UnpackedRow& out) {
    if (!matrix.transposed) {
      std::memcpy(out.codes.data(), &matrix.data[row * matrix.cols * kBytes], matrix.cols * kBytes);
      return;
    }
    for (int64_t k = 0; k < matrix.cols; ++k) {
      std::memcpy(&out.codes[k * kBytes], &matrix.data[(k * matrix.rows + row) * kBytes], kBytes);
    }
  }

  static void pack(const UnpackedRow& in, const PackedMatrix& matrix, int64_t row,
                   PackedArrays out) {
    std::memcpy(out.data + row * matrix.cols * kBytes, in.codes.data(), matrix.cols * kBytes);
  }
};

/// Q4_ZP and Q4_ZP_T.
template <bool kTransposed>
struct ZeroPoints {
  static constexpr int kElements = 1;
  static constexpr int kBytes = 0;
  static constexpr int kLargestGroup = 1 << 20;
  static constexpr uint32_t kDefaultZero = 8;

  static Layout layout(const PackedMatrix& matrix) {
    if (float_zeros(matrix)) return {SchemeId::Int4FloatZero, matrix.group};
    const bool halves = matrix.scale_type == DType::F16;
    return {halves ? SchemeId::Int4ZeroF16 : SchemeId::Int4ZeroF32, matrix.group};
  }

  static PackedSizes sizes(const PackedMatrix& matrix) {
    check_options(matrix);
    const uint64_t rows = matrix.rows;
    const int64_t groups = group_count(matrix);
    int64_t zero_bytes = kTransposed ? 4 * groups : ceil_div(groups, 2);
    if (matrix.zero_type != DType::U8) zero_bytes = groups * size_of(matrix.zero_type);
    return {.data = rows * groups * matrix.group / 2,
            .scales = rows * groups * size_of(matrix.scale_type),
            .zeros = rows * zero_bytes};
  }

  static void unpack(const PackedMatrix& matrix, int64_t row, UnpackedRow& out) {
    const int64_t groups = group_count(matrix);
    const int64_t words = groups * matrix.group / 8;
    for (int64_t i = 0; i < words; ++i) {
      auto word = load_unaligned<Word>(&matrix.data[4 * place(matrix, row, i, words)]);
      wiring::plane<4, 1>(wiring::kUnpack, word, &out.codes[8 * i]);
    }
    const bool halves = layout(matrix).scheme == SchemeId::Int4ZeroF16;
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t at = place(matrix, row, g, groups);
      out.scales[g] = halves ? load_unaligned<uint16_t>(&matrix.scales[2 * at])
                             : float_bits(matrix.scales, matrix.scale_type, at);
      if (matrix.zeros.empty()) {
        out.offsets[g] = kDefaultZero;
      } else if (float_zeros(matrix)) {
        out.offsets[g] = float_bits(matrix.zeros, matrix.zero_type, at);
      } else {
        const int64_t nibble = zero_nibble(matrix, row, g, groups);
        out.offsets[g] = (static_cast<uint32_t>(matrix.zeros[nibble / 2]) >> (nibble % 2 * 4)) & 15;
      }
    }
  }

  static void pack(const UnpackedRow& in, const PackedMatrix& matrix, int64_t row,
                   PackedArrays out) {
    const int64_t groups = group_count(matrix);
    const int64_t words = groups * matrix.group / 8;
    for (int64_t i = 0; i < words; ++i) {
      auto codes = load_unaligned<std::array<uint8_t, 8>>(&in.codes[8 * i]);
      Word word{};
      wiring::plane<4, 1>(wiring::kPack, word, codes.data());
      store_unaligned(out.data + 4 * place(matrix, row, i, words), word);
    }
    const bool halves = layout(matrix).scheme == SchemeId::Int4ZeroF16;
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t at = place(matrix, row, g, groups);
      if (halves) {
        store_unaligned<uint16_t>(out.scales + 2 * at, in.scales[g]);
      } else {
        store_float(out.scales, matrix.scale_type, at, std::bit_cast<float>(in.scales[g]));
      }
      if (float_zeros(matrix)) {
        store_float(out.zeros, matrix.zero_type, at, std::bit_cast<float>(in.offsets[g]));
      } else {
        const int64_t nibble = zero_nibble(matrix, row, g, groups);
        out.zeros[nibble / 2] |= static_cast<std::byte>(in.offsets[g] << (nibble % 2 * 4));
      }
    }
  }

 private:
  static void check_options(const PackedMatrix& matrix) {
    const int group = matrix.group;
    check(group >= 16 && group <= kLargestGroup && std::has_single_bit<unsigned>(group),
          "the group of a matrix with zero points must be a power of two from 16 to {}, not {}",
          kLargestGroup, group);
    const DType scale = matrix.scale_type;
    const DType zero = matrix.zero_type;
    check(scale == DType::F16 || (!kTransposed && scale == DType::F32), "{} scales cannot be {}",
          format_info(matrix.format).name, name_of(scale));
    check(zero == DType::U8 || (!kTransposed && (zero == DType::F16 || zero == DType::F32)),
          "{} zero points cannot be {}", format_info(matrix.format).name, name_of(zero));
  }

  static int64_t group_count(const PackedMatrix& matrix) {
    return ceil_div(matrix.cols, matrix.group);
  }

  /// A matrix without any arrays stands for one that has them all.
  static bool float_zeros(const PackedMatrix& matrix) {
    return matrix.zero_type != DType::U8 && (!matrix.zeros.empty() || matrix.data.empty());
  }

  static uint32_t float_bits(std::span<const std::byte> array, DType type, int64_t index) {
    return std::bit_cast<uint32_t>(load_float(array.data(), type, index));
  }

  /// The index of a row's item `i` in an array with `count` items for each row.
  static int64_t place(const PackedMatrix& matrix, int64_t row, int64_t i, int64_t count) {
    return kTransposed ? i * matrix.rows + row : row * count + i;
  }

  static int64_t zero_nibble(const PackedMatrix& matrix, int64_t row, int64_t g, int64_t groups) {
    return kTransposed ? 2 * transposed_word(matrix, row, g) : row * round_up(groups, 2) + g;
  }
};

struct Int8Rows {
  static constexpr int kElements = 1;
  static constexpr int kBytes = 0;
  static constexpr uint32_t kSignBits = 0x80808080;

  static Layout layout(const PackedMatrix& /*matrix*/) {
    return {SchemeId::W8A8, scheme_of(SchemeId::W8A8).granule};
  }

  static PackedSizes sizes(const PackedMatrix& matrix) {
    const uint64_t rows = matrix.rows;
    return {.data = rows * round_up(matrix.cols, 4), .scales = rows * sizeof(float)};
  }

  static void unpack(const PackedMatrix& matrix, int64_t row, UnpackedRow& out) {
    for (int64_t k = 0; k < matrix.cols; k += 4) {
      const auto word = load_unaligned<uint32_t>(&matrix.data[transposed_word(matrix, row, k / 4)]);
      store_unaligned(&out.codes[k], word ^ kSignBits);
    }
    out.row_scale = load_float(matrix.scales.data(), DType::F32, row);
  }

  static void pack(const UnpackedRow& in, const PackedMatrix& matrix, int64_t row,
                   PackedArrays out) {
    for (int64_t k = 0; k < matrix.cols; k += 4) {
      uint32_t word = load_unaligned<uint32_t>(&in.codes[k]) ^ kSignBits;
      if (matrix.cols - k < 4) word &= (1U << (8 * (matrix.cols - k))) - 1;
      store_unaligned(out.data + transposed_word(matrix, row, k / 4), word);
    }
    store_float(out.scales, DType::F32, row, in.row_scale);
  }
};

}  // namespace

constexpr Storage kDenseF32 = storage_of<Dense<SchemeId::F32>>();
constexpr Storage kDenseF16 = storage_of<Dense<SchemeId::F16>>();
constexpr Storage kDenseBf16 = storage_of<Dense<SchemeId::BF16>>();
constexpr Storage kZeroPoints = storage_of<ZeroPoints<false>>();
constexpr Storage kZeroPointsTransposed = storage_of<ZeroPoints<true>>();
constexpr Storage kInt8Rows = storage_of<Int8Rows>();

}  // namespace packdot
