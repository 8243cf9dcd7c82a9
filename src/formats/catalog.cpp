#include "formats/catalog.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "core/check.h"
#include "core/names.h"
#include "formats/block_storage.h"
#include "formats/grid_blocks.h"
#include "formats/groups.h"
#include "formats/planar.h"
#include "formats/quantizers.h"

namespace packdot {
namespace {

using enum Format;
constexpr int kNotGguf = -1;
constexpr Quantizer* kReadOnly = nullptr;

// clang-format off
constexpr auto kCodecs = std::to_array<Codec>({
    {F32,         "f32",         0,        kDenseF32,                                round_dense},
    {F16,         "f16",         1,        kDenseF16,                                round_dense},
    {BF16,        "bf16",        30,       kDenseBf16,                               round_dense},
    {Q4_0,        "q4_0",        2,        kBlocks<blocks::Q4_0>,                    round_centered},
    {Q4_1,        "q4_1",        3,        kBlocks<blocks::Q4_1>,                    round_min_max},
    {Q5_0,        "q5_0",        6,        kBlocks<blocks::Q5_0>,                    round_centered},
    {Q5_1,        "q5_1",        7,        kBlocks<blocks::Q5_1>,                    round_min_max},
    {Q8_0,        "q8_0",        8,        kBlocks<blocks::Q8_0>,                    round_symmetric},
    {Q2_K,        "q2_k",        10,       kBlocks<blocks::Q2_K>,                    search_min_max},
    {Q3_K,        "q3_k",        11,       kBlocks<blocks::Q3_K>,                    search_linear},
    {Q4_K,        "q4_k",        12,       kBlocks<blocks::Q4_K>,                    search_min_max},
    {Q5_K,        "q5_k",        13,       kBlocks<blocks::Q5_K>,                    search_min_max},
    {Q6_K,        "q6_k",        14,       kBlocks<blocks::Q6_K>,                    search_linear},
    {Q8_K,        "q8_k",        15,       kBlocks<blocks::Q8_K>,                    round_q8_k},
    {IQ4_NL,      "iq4_nl",      20,       kBlocks<blocks::IQ4_NL>,                  search_nonlinear},
    {IQ4_XS,      "iq4_xs",      23,       kBlocks<blocks::IQ4_XS>,                  search_nonlinear},
    {MXFP4,       "mxfp4",       39,       kBlocks<blocks::MXFP4>,                   round_fp4},
    {NVFP4,       "nvfp4",       40,       kBlocks<blocks::NVFP4>,                   round_fp4},
    {Q1_0,        "q1_0",        41,       kBlocks<blocks::Q1_0>,                    round_sign},
    {TQ1_0,       "tq1_0",       34,       kBlocks<blocks::TQ1_0>,                   round_symmetric},
    {TQ2_0,       "tq2_0",       35,       kBlocks<blocks::TQ2_0>,                   round_symmetric},
    {Q2_0,        "q2_0",        42,       kBlocks<blocks::Q2_0>,                    round_symmetric},
    {PQ2_0,       "pq2_0",       142,      kBlocks<blocks::PQ2_0>,                   round_symmetric},
    {TQ2_0_G128,  "tq2_0_g128",  42,       kBlocks<blocks::TQ2_0_G128>,              round_symmetric},
    {PTQ1_0,      "ptq1_0",      143,      kBlocks<blocks::PTQ1_0>,                  round_symmetric},
    {Q1_0_SOA,    "q1_0_soa",    kNotGguf, kBlocks<blocks::Q1_0, ScalesFirst>,       round_sign},
    {TERNARY_SOA, "ternary_soa", kNotGguf, kBlocks<blocks::TQ2_0_G128, ScalesFirst>, round_symmetric},
    {Q4_ZP,       "q4_zp",       kNotGguf, kZeroPoints,                              round_zero_point},
    {Q4_ZP_T,     "q4_zp_t",     kNotGguf, kZeroPointsTransposed,                    round_zero_point},
    {W8A8,        "w8a8",        kNotGguf, kInt8Rows,                                round_rows},
    {IQ1_S,       "iq1_s",       19,       kBlocks<blocks::IQ1_S>,                   kReadOnly},
    {IQ1_M,       "iq1_m",       29,       kBlocks<blocks::IQ1_M>,                   kReadOnly},
    {IQ2_XXS,     "iq2_xxs",     16,       kBlocks<blocks::IQ2_XXS>,                 kReadOnly},
    {IQ2_XS,      "iq2_xs",      17,       kBlocks<blocks::IQ2_XS>,                  kReadOnly},
    {IQ2_S,       "iq2_s",       22,       kBlocks<blocks::IQ2_S>,                   kReadOnly},
    {IQ3_XXS,     "iq3_xxs",     18,       kBlocks<blocks::IQ3_XXS>,                 kReadOnly},
    {IQ3_S,       "iq3_s",       21,       kBlocks<blocks::IQ3_S>,                   kReadOnly},
    {F8_E4M3,     "f8_e4m3",     43,       kFp8,                                     round_e4m3},
    {W8A8_FP8,    "w8a8_fp8",    kNotGguf, kFp8A8,                                   round_e4m3},
    {F8_GROUPS,   "f8_groups",   kNotGguf, kFp8Groups,                               kReadOnly},
    {Q8_ZP,       "q8_zp",       kNotGguf, kInt8ZeroPoints,                          kReadOnly},
    {Q1_AFFINE,   "q1_affine",   kNotGguf, kAffine1,                                 kReadOnly},
    {Q2_AFFINE,   "q2_affine",   kNotGguf, kAffine2,                                 kReadOnly},
    {Q4_AFFINE,   "q4_affine",   kNotGguf, kAffine4,                                 kReadOnly},
    {Q8_AFFINE,   "q8_affine",   kNotGguf, kAffine8,                                 kReadOnly},
});
// clang-format on

static_assert(std::ranges::is_sorted(kCodecs, {}, &Codec::format) &&
                  static_cast<size_t>(kCodecs.back().format) + 1 == kCodecs.size(),
              "the table is indexed by Format");

/// Keeps every size, padding included, far below 2^63.
constexpr int64_t kLargestExtent = INT32_MAX;
constexpr int64_t kMostElements = int64_t{1} << 48;

}  // namespace

const Codec& codec_of(Format format) {
  const auto index = static_cast<size_t>(format);
  check(index < kCodecs.size(), "unknown format {}", index);
  return kCodecs[index];
}

std::span<const FormatInfo> all_formats() {
  static const auto infos = [] {
    std::array<FormatInfo, kCodecs.size()> result{};
    std::ranges::transform(kCodecs, result.begin(), [](const Codec& codec) {
      return FormatInfo{codec.format,
                        codec.name,
                        codec.gguf_id,
                        codec.storage.block_elements,
                        codec.storage.block_bytes,
                        codec.storage.has_groups,
                        codec.quantize == kReadOnly};
    });
    return result;
  }();
  return infos;
}

const FormatInfo& format_info(Format format) {
  return all_formats()[&codec_of(format) - kCodecs.data()];
}

Format parse_format(std::string_view name) {
  const std::string lower = lower_case(name);
  std::string known;
  for (const Codec& codec : kCodecs) {
    if (lower == codec.name) return codec.format;
    known.append(known.empty() ? "" : ", ").append(codec.name);
  }
  fail("unknown type '{}'; the types are {}", name, known);
}

std::optional<Format> format_from_gguf_id(uint32_t id) {
  for (const Codec& codec : kCodecs) {
    if (codec.gguf_id == int64_t{id}) return codec.format;
  }
  return std::nullopt;
}

PackedSizes packed_sizes(const PackedMatrix& matrix) {
  const Codec& codec = codec_of(matrix.format);
  const int64_t rows = matrix.rows;
  const int64_t cols = matrix.cols;
  check(rows > 0 && cols > 0, "a matrix needs rows and columns, not {} by {}", rows, cols);
  check(rows <= kLargestExtent && cols <= kLargestExtent && rows * cols <= kMostElements,
        "a matrix of {} by {} is too large", rows, cols);
  check(cols % codec.storage.block_elements == 0,
        "the length of a {} row must be a multiple of {}, not {}", codec.name,
        codec.storage.block_elements, cols);
  PackedSizes sizes = codec.storage.sizes(matrix);
  if (stores_row_scales(matrix)) sizes.scales = rows * sizeof(float);
  return sizes;
}

bool takes_row_scales(Format format) { return format > BF16 && !format_info(format).has_groups; }

bool stores_row_scales(const PackedMatrix& matrix) {
  return matrix.format == W8A8 ||
         (takes_row_scales(matrix.format) && matrix.scale_type == DType::F32);
}

bool narrows_scales(const PackedMatrix& matrix) {
  const Storage& storage = codec_of(matrix.format).storage;
  return storage.has_groups && matrix.scale_type != DType::F16 &&
         scheme_of(storage.layout(matrix).scheme).scale == ScaleKind::F16;
}

PackedMatrix without_arrays(const PackedMatrix& matrix) {
  PackedMatrix like = {.format = matrix.format,
                       .rows = matrix.rows,
                       .cols = matrix.cols,
                       .multiplier = matrix.multiplier};
  if (matrix.format != W8A8 && stores_row_scales(matrix)) like.scale_type = DType::F32;
  if (!format_info(matrix.format).has_groups) return like;
  like.group = matrix.group;
  like.scale_type = matrix.scale_type;
  if (!matrix.zeros.empty()) like.zero_type = matrix.zero_type;
  return like;
}

PackedMatrix owning_copy(PackedMatrix matrix) {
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

void validate(const PackedMatrix& matrix) {
  const Codec& codec = codec_of(matrix.format);
  const PackedSizes sizes = packed_sizes(matrix);
  const auto expect = [&](std::string_view what, uint64_t needed, size_t given) {
    check(given == needed, "a {} matrix of {} by {} needs {} bytes of {}, not {}", codec.name,
          matrix.rows, matrix.cols, needed, what, given);
  };
  expect("data", sizes.data, matrix.data.size());
  expect("scales", sizes.scales, matrix.scales.size());
  if (!matrix.zeros.empty()) expect("zero points", sizes.zeros, matrix.zeros.size());
  if (scheme_of(codec.storage.layout(matrix).scheme).offset == OffsetKind::F16)
    expect("biases", sizes.zeros, matrix.zeros.size());
  check(!matrix.transposed || scheme_of(codec.storage.layout(matrix).scheme).dense(),
        "only a dense matrix can be transposed, not {}", codec.name);
  check(std::isfinite(matrix.multiplier), "a matrix's multiplier must be finite, not {}",
        matrix.multiplier);
}

}  // namespace packdot
