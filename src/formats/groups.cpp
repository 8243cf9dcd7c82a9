#include "formats/groups.h"

#include <bit>
#include <cmath>

#include "core/check.h"
#include "core/floats.h"
#include "formats/quantizers.h"
#include "formats/wiring.h"

namespace packdot {
namespace {

/// The power of two that brings a row's largest scale or bias near the top of f16's range. There
/// any bf16 within 2^31 of it is exact, so one scheme serves both types.
float f16_divisor(float largest) {
  return std::isnormal(largest) ? std::ldexp(1.0F, std::max(std::ilogb(largest) - 14, -126)) : 1;
}

/// kScheme is that of a matrix with f16 scales and integer zero points.
template <SchemeId kScheme, bool kTransposed = false>
class Groups {
  static constexpr int kBits = scheme_of(kScheme).bits;
  static constexpr bool kHasBiases = scheme_of(kScheme).offset == OffsetKind::F16;
  static constexpr bool kHasZeros = scheme_of(kScheme).offset == OffsetKind::ZeroU8;
  /// ONNX Runtime's format has schemes for f32 scales and for float zero points too.
  static constexpr bool kIsOnnx = kScheme == SchemeId::Int4ZeroF16 && !kTransposed;
  static constexpr int kWordCodes = 32 / kBits;
  using Word = std::array<uint8_t, 4>;

 public:
  static constexpr int kElements = 1;
  static constexpr int kBytes = 0;
  static constexpr int kLargestGroup = 1 << 20;

  static Layout layout(const PackedMatrix& matrix) {
    if (float_zeros(matrix)) return {SchemeId::Int4FloatZero, matrix.group};
    const bool wide = kIsOnnx && matrix.scale_type == DType::F32;
    return {wide ? SchemeId::Int4ZeroF32 : kScheme, matrix.group};
  }

  static PackedSizes sizes(const PackedMatrix& matrix) {
    check_options(matrix);
    const uint64_t rows = matrix.rows;
    const int64_t groups = group_count(matrix);
    const int64_t scale_bytes = groups * size_of(matrix.scale_type);
    int64_t zero_bytes = kHasBiases ? scale_bytes : 0;
    if (kHasZeros) zero_bytes = kTransposed ? 4 * groups : ceil_div(groups * kBits, 8);
    if (matrix.zero_type != DType::U8) zero_bytes = groups * size_of(matrix.zero_type);
    return {rows * groups * matrix.group * kBits / 8, rows * scale_bytes, rows * zero_bytes};
  }

  static void unpack(const PackedMatrix& matrix, int64_t row, UnpackedRow& out) {
    const int64_t groups = group_count(matrix);
    const int64_t words = groups * matrix.group / kWordCodes;
    for (int64_t i = 0; i < words; ++i) {
      auto word = load_unaligned<Word>(&matrix.data[4 * place(matrix, row, i, words)]);
      wiring::plane<kBits, kBits == 8 ? 4 : 1>(wiring::kUnpack, word, &out.codes[kWordCodes * i]);
    }
    if (narrows_scales(matrix)) out.row_scale = f16_divisor(largest_factor(matrix, row));
    const bool halves = has_halves(matrix);
    const auto field = [&](std::span<const std::byte> array, DType type, int64_t at) -> uint32_t {
      if (halves && type == DType::F16) return load_unaligned<uint16_t>(&array[2 * at]);
      const float value = load_float(array.data(), type, at);
      return halves ? f32_to_f16(value / out.row_scale) : std::bit_cast<uint32_t>(value);
    };
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t at = place(matrix, row, g, groups);
      out.scales[g] = field(matrix.scales, matrix.scale_type, at);
      if (kHasBiases || float_zeros(matrix)) {
        out.offsets[g] = field(matrix.zeros, offset_type(matrix), at);
      } else if (kHasZeros && matrix.zeros.empty()) {
        out.offsets[g] = 1 << (kBits - 1);
      } else if (kHasZeros) {
        const int64_t bit = zero_bit(matrix, row, g, groups);
        out.offsets[g] =
            static_cast<uint32_t>(matrix.zeros[bit / 8]) >> bit % 8 & ((1 << kBits) - 1);
      }
    }
  }

  static void pack(const UnpackedRow& in, const PackedMatrix& matrix, int64_t row,
                   PackedArrays out) {
    const int64_t groups = group_count(matrix);
    const int64_t words = groups * matrix.group / kWordCodes;
    for (int64_t i = 0; i < words; ++i) {
      auto codes = load_unaligned<std::array<uint8_t, kWordCodes>>(&in.codes[kWordCodes * i]);
      Word word{};
      wiring::plane<kBits, kBits == 8 ? 4 : 1>(wiring::kPack, word, codes.data());
      store_unaligned(out.data + 4 * place(matrix, row, i, words), word);
    }
    const bool halves = has_halves(matrix);
    const auto put = [&](std::byte* array, DType type, int64_t at, uint32_t field) {
      if (halves && type == DType::F16) return store_unaligned<uint16_t>(array + 2 * at, field);
      store_float(array, type, at,
                  halves ? f16_to_f32(field) * in.row_scale : std::bit_cast<float>(field));
    };
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t at = place(matrix, row, g, groups);
      put(out.scales, matrix.scale_type, at, in.scales[g]);
      if (kHasBiases || float_zeros(matrix)) {
        put(out.zeros, offset_type(matrix), at, in.offsets[g]);
      } else if (kHasZeros) {
        const int64_t bit = zero_bit(matrix, row, g, groups);
        out.zeros[bit / 8] |= static_cast<std::byte>(in.offsets[g] << bit % 8);
      }
    }
  }

 private:
  static void check_options(const PackedMatrix& matrix) {
    constexpr int kLeast = scheme_of(kScheme).granule;
    const std::string_view name = format_info(matrix.format).name;
    const int group = matrix.group;
    check(group >= kLeast && group <= kLargestGroup && std::has_single_bit<unsigned>(group),
          "the group of a {} matrix must be a power of two from {} to {}, not {}", name, kLeast,
          kLargestGroup, group);
    const DType scale = matrix.scale_type;
    const DType zero = matrix.zero_type;
    check(kTransposed ? scale == DType::F16 : is_float(scale), "{} scales cannot be {}", name,
          name_of(scale));
    check(zero == DType::U8 || (kIsOnnx && (zero == DType::F16 || zero == DType::F32)),
          "{} zero points cannot be {}", name, name_of(zero));
  }

  static int64_t group_count(const PackedMatrix& matrix) {
    return ceil_div(matrix.cols, matrix.group);
  }

  /// A matrix without any arrays stands for one that has them all.
  static bool float_zeros(const PackedMatrix& matrix) {
    return kIsOnnx && matrix.zero_type != DType::U8 &&
           (!matrix.zeros.empty() || matrix.data.empty());
  }

  static bool has_halves(const PackedMatrix& matrix) {
    return scheme_of(layout(matrix).scheme).scale == ScaleKind::F16;
  }

  static DType offset_type(const PackedMatrix& matrix) {
    return kHasBiases ? matrix.scale_type : matrix.zero_type;
  }

  static float largest_factor(const PackedMatrix& matrix, int64_t row) {
    const int64_t groups = group_count(matrix);
    float largest = 0;
    for (const auto& array : {matrix.scales, kHasBiases ? matrix.zeros : matrix.scales}) {
      for (int64_t at = row * groups; at < (row + 1) * groups; ++at)
        largest = std::max(largest, std::abs(load_float(array.data(), matrix.scale_type, at)));
    }
    return largest;
  }

  /// The index of a row's item `i` in an array with `count` items for each row.
  static int64_t place(const PackedMatrix& matrix, int64_t row, int64_t i, int64_t count) {
    return kTransposed ? i * matrix.rows + row : row * count + i;
  }

  static int64_t zero_bit(const PackedMatrix& matrix, int64_t row, int64_t g, int64_t groups) {
    if (kTransposed) return 32 * place(matrix, row, g, groups);
    return row * round_up(groups * kBits, 8) + g * kBits;
  }
};

}  // namespace

void set_group_scales(const PackedMatrix& like, std::span<const float> scales, UnpackedRow& row) {
  const bool halves = like.scale_type == DType::F16 || narrows_scales(like);
  row.row_scale = narrows_scales(like) ? f16_divisor(largest_magnitude(scales)) : 1;
  std::ranges::transform(scales, row.scales.begin(), [&](float scale) {
    return halves ? f32_to_f16(scale / row.row_scale) : std::bit_cast<uint32_t>(scale);
  });
}

constexpr Storage kZeroPoints = storage_of<Groups<SchemeId::Int4ZeroF16>>();
constexpr Storage kZeroPointsTransposed = storage_of<Groups<SchemeId::Int4ZeroF16, true>>();
constexpr Storage kInt8ZeroPoints = storage_of<Groups<SchemeId::Int8Zero>>();
constexpr Storage kAffine1 = storage_of<Groups<SchemeId::Affine1>>();
constexpr Storage kAffine2 = storage_of<Groups<SchemeId::Affine2>>();
constexpr Storage kAffine4 = storage_of<Groups<SchemeId::Affine4>>();
constexpr Storage kAffine8 = storage_of<Groups<SchemeId::Affine8>>();
constexpr Storage kFp8Groups = storage_of<Groups<SchemeId::Fp8Groups>>();

}  // namespace packdot
