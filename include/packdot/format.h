// Packed weights in host memory, as files store them. docs/formats.md has the layouts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"
#include "packdot/tensor.h"

namespace packdot {

// clang-format off
enum class Format : uint8_t {
  F32, F16, BF16,
  Q4_0, Q4_1, Q5_0, Q5_1, Q8_0,
  Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K,
  IQ4_NL, IQ4_XS, MXFP4, NVFP4,
  Q1_0, TQ1_0, TQ2_0, Q2_0, PQ2_0, TQ2_0_G128, PTQ1_0,
  Q1_0_SOA, TERNARY_SOA,  ///< all scales, then all codes
  Q4_ZP,                  ///< ONNX Runtime's MatMulNBits
  Q4_ZP_T,                ///< the same values, transposed
  W8A8,                   ///< int8 rows, multiplied by activations quantised per row
  IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S,
  F8_E4M3,
  W8A8_FP8,               ///< the same, whose activations a device may round to E4M3 too
  F8_GROUPS,              ///< E4M3 with a scale for each group
  Q8_ZP,                  ///< as Q4_ZP, with bytes for codes and zero points
  Q1_AFFINE, Q2_AFFINE, Q4_AFFINE, Q8_AFFINE,  ///< MLX's: scale · code + bias
};
// clang-format on

struct FormatInfo {
  Format format;
  std::string_view name;  ///< lower case: "q4_k"
  int gguf_id;            ///< the id written to GGUF files; -1 if they cannot hold the format
  int block_elements;     ///< a row's length is a multiple of this
  int block_bytes;        ///< 0 where scales lie in arrays of their own
  bool has_groups;        ///< whether PackedMatrix::group applies
  bool read_only;         ///< whether `quantize` refuses it
};

PACKDOT_API std::span<const FormatInfo> all_formats();
PACKDOT_API const FormatInfo& format_info(Format format);
/// Accepts a name in any letter case; the error for an unknown one lists those that exist.
PACKDOT_API Format parse_format(std::string_view name);

/// A matrix of `rows` outputs by `cols` inputs. Copies share the bytes.
struct PackedMatrix {
  Format format = Format::F32;
  int64_t rows = 0;
  int64_t cols = 0;
  std::span<const std::byte> data;  ///< any alignment

  /// Of each group, or for W8A8 of each row. Any other format that is not dense has an f32 for each
  /// row here if `scale_type` is F32.
  std::span<const std::byte> scales;
  /// Zero points, where empty means the middle code; or the biases of an affine format.
  std::span<const std::byte> zeros;
  int group = 0;                  ///< inputs that share a scale, if the format has groups
  DType scale_type = DType::F16;  ///< a float type, also that of biases
  DType zero_type = DType::U8;    ///< Q4_ZP only: U8 (two to a byte), F16 or F32

  bool transposed = false;  ///< dense formats only: `data` is [cols, rows]
  float multiplier = 1.0F;  ///< scales every element; the `.scale` tensor of NVFP4 files

  std::shared_ptr<const void> owner;  ///< keeps the bytes alive; null if the caller does

  size_t nbytes() const { return data.size() + scales.size() + zeros.size(); }
};

struct QuantizeOptions {
  int group = 32;   ///< for Q4_ZP and Q4_ZP_T
  int threads = 0;  ///< 0: every core

  // For whole models:
  bool pure = false;   ///< gives every matrix the one type, the embedding and the head too
  bool force = false;  ///< also makes the conversions that ruin a model
  /// Each is PATTERN=FORMAT. The first whose regular expression is found in a matrix's name gives
  /// it that format.
  std::vector<std::string> tensor_types;
  /// An importance matrix, as llama.cpp's `llama-imatrix` writes it.
  std::filesystem::path imatrix;
};

/// Packs row-major `values`, which must be finite. The result's multiplier is a power of two that
/// brings them into the range of the format's scales: for NVFP4 and FP8 always, and for others
/// where they would underflow.
PACKDOT_API PackedMatrix quantize(std::span<const float> values, int64_t rows, int64_t cols,
                                  Format format, const QuantizeOptions& options = {});
/// Converts a packed or dense matrix, a few rows at a time.
PACKDOT_API PackedMatrix quantize(const PackedMatrix& source, Format format,
                                  const QuantizeOptions& options = {});

PACKDOT_API std::vector<float> dequantize(const PackedMatrix& matrix);
PACKDOT_API void dequantize(const PackedMatrix& matrix, std::span<float> out);
PACKDOT_API void dequantize_row(const PackedMatrix& matrix, int64_t row, std::span<float> out);

/// These four rearrange a matrix without quantising it again. A run of rows shares the bytes where
/// the format keeps each row together.
PACKDOT_API PackedMatrix slice_rows(const PackedMatrix& matrix, int64_t first, int64_t count,
                                    int threads = 0);
PACKDOT_API PackedMatrix gather_rows(const PackedMatrix& matrix, std::span<const int64_t> rows,
                                     int threads = 0);
/// The cuts lie at multiples of column_step(), or at the end of the rows.
PACKDOT_API PackedMatrix slice_cols(const PackedMatrix& matrix, int64_t first, int64_t count,
                                    int threads = 0);
/// The parts have one format and width. Multipliers that differ become a scale for each row, which
/// dense formats and those with groups cannot have.
PACKDOT_API PackedMatrix stack_rows(std::span<const PackedMatrix> parts);

/// The columns that share a block or a scale.
PACKDOT_API int64_t column_step(const PackedMatrix& matrix);

/// Random codes with scales that give the weights a deviation near 0.02, for benchmarks and tests.
/// Far quicker than quantising random values.
PACKDOT_API PackedMatrix random_matrix(Format format, int64_t rows, int64_t cols, uint64_t seed,
                                       const QuantizeOptions& options = {});

}  // namespace packdot
