#include "formats/planar.h"

#include <cstring>

#include "core/floats.h"
#include "core/math.h"

namespace packdot {
namespace {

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

struct Int8Rows {
  static constexpr int kElements = 1;
  static constexpr int kBytes = 0;
  static constexpr uint32_t kSignBits = 0x80808080;

  static Layout layout(const PackedMatrix& /*matrix*/) {
    return {SchemeId::W8A8, scheme_of(SchemeId::W8A8).granule};
  }

  static PackedSizes sizes(const PackedMatrix& matrix) {
    return {.data = static_cast<uint64_t>(matrix.rows * round_up(matrix.cols, 4))};
  }

  static void unpack(const PackedMatrix& matrix, int64_t row, UnpackedRow& out) {
    for (int64_t k = 0; k < matrix.cols; k += 4) {
      const auto word = load_unaligned<uint32_t>(&matrix.data[transposed_word(matrix, row, k / 4)]);
      store_unaligned(&out.codes[k], word ^ kSignBits);
    }
  }

  static void pack(const UnpackedRow& in, const PackedMatrix& matrix, int64_t row,
                   PackedArrays out) {
    for (int64_t k = 0; k < matrix.cols; k += 4) {
      uint32_t word = load_unaligned<uint32_t>(&in.codes[k]) ^ kSignBits;
      if (matrix.cols - k < 4) word &= (1U << (8 * (matrix.cols - k))) - 1;
      store_unaligned(out.data + transposed_word(matrix, row, k / 4), word);
    }
  }
};

}  // namespace

constexpr Storage kDenseF32 = storage_of<Dense<SchemeId::F32>>();
constexpr Storage kDenseF16 = storage_of<Dense<SchemeId::F16>>();
constexpr Storage kDenseBf16 = storage_of<Dense<SchemeId::BF16>>();
constexpr Storage kFp8 = storage_of<Dense<SchemeId::Fp8>>();
constexpr Storage kFp8A8 = storage_of<Dense<SchemeId::Fp8A8>>();
constexpr Storage kInt8Rows = storage_of<Int8Rows>();

}  // namespace packdot
