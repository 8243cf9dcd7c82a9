#include "formats/unpack.h"

#include <algorithm>

#include "formats/catalog.h"
#include "formats/weights.h"
#include "support/refusal.h"

namespace packdot {
namespace {

TEST(Catalog, FindsFormatsByNameAndId) {
  for (const FormatInfo& info : all_formats()) {
    EXPECT_EQ(parse_format(info.name), info.format);
    if (info.gguf_id < 0) continue;
    EXPECT_EQ(format_from_gguf_id(info.gguf_id), info.gguf_id == 42 ? Format::Q2_0 : info.format);
  }
  EXPECT_EQ(parse_format("Iq4_XS"), Format::IQ4_XS);
  EXPECT_TRUE(refuses([] { parse_format("q9"); }, "'q9'; the types are f32, f16"));
  EXPECT_EQ(format_from_gguf_id(9), std::nullopt);
  EXPECT_EQ(format_from_gguf_id(UINT32_MAX), std::nullopt);
}

TEST(Catalog, RefusesMatricesThatContradictThemselves) {
  const auto refuses_changed = [](Format format, auto change, std::string_view cause) {
    PackedMatrix matrix = random_matrix(format, 4, 64, 1);
    change(matrix);
    return refuses([&] { dequantize(matrix); }, cause);
  };
  using enum Format;
  EXPECT_TRUE(refuses_changed(
      Q4_0, [](auto& m) { m.rows = 5; }, "180 bytes of data, not 144"));
  EXPECT_TRUE(refuses_changed(
      Q4_0, [](auto& m) { m.rows = -4; }, "not -4 by 64"));
  EXPECT_TRUE(refuses_changed(
      F32, [](auto& m) { m.rows += int64_t{1} << 56; }, "too large"));
  EXPECT_TRUE(refuses_changed(
      F32, [](auto& m) { m.rows = m.cols = INT32_MAX; }, "too large"));
  EXPECT_TRUE(refuses_changed(
      Q4_0, [](auto& m) { m.transposed = true; }, "transposed"));
  EXPECT_TRUE(refuses_changed(
      Q4_0, [](auto& m) { m.multiplier = INFINITY; }, "multiplier"));
  EXPECT_TRUE(refuses_changed(
      W8A8, [](auto& m) { m.scales = {}; }, "16 bytes of scales"));
  EXPECT_TRUE(refuses_changed(
      Q4_ZP, [](auto& m) { m.zeros = m.data; }, "4 bytes of zero points"));
  EXPECT_TRUE(refuses_changed(
      Q4_ZP, [](auto& m) { m.group = 0; }, "power of two"));
  EXPECT_TRUE(refuses_changed(
      Q4_ZP, [](auto& m) { m.scale_type = DType::I32; }, "be i32"));
  EXPECT_TRUE(refuses_changed(
      Q4_ZP_T, [](auto& m) { m.zero_type = DType::F16; }, "be f16"));
}

TEST(RowSource, StacksFormatsOfOneLayout) {
  const PackedMatrix top = random_matrix(Format::PQ2_0, 2, 384, 1);
  const PackedMatrix bottom = random_matrix(Format::PTQ1_0, 3, 384, 2);
  const RowSource source({top, bottom});
  EXPECT_EQ(source.rows(), 5);
  EXPECT_FALSE(source.has_row_scales());

  UnpackedRow row(source.layout(), 384);
  std::vector<float> actual(384);
  std::vector<float> expected(384);
  source.unpack(2, row);
  decode_row(source.layout(), row, actual);
  dequantize_row(bottom, 0, expected);
  EXPECT_TRUE(same_bits(actual, expected));

  EXPECT_TRUE(refuses([&] { source.unpack(5, row); }, "row 5 is outside"));
  EXPECT_TRUE(refuses([&] { RowSource({top, quantize(top, Format::Q2_0)}); }, "layouts differ"));
  EXPECT_TRUE(refuses([&] { RowSource({top, random_matrix(top.format, 1, 128, 1)}); }, "columns"));
  EXPECT_TRUE(refuses([] { RowSource({}); }, "no matrices"));
}

TEST(RowSource, PadsWithZeroScales) {
  const RowSource source({random_matrix(Format::Q4_1, 1, 96, 1)});
  UnpackedRow row(source.layout(), 96);
  source.unpack(0, row);
  EXPECT_EQ(row.codes.size(), 256U);
  EXPECT_EQ(std::vector(row.scales.begin() + 3, row.scales.end()), std::vector<uint32_t>(5));
  EXPECT_EQ(std::vector(row.offsets.begin() + 3, row.offsets.end()), std::vector<uint32_t>(5));
}

TEST(RowSource, AppliesTheMultiplier) {
  for (const Format format : {Format::NVFP4, Format::W8A8, Format::F16}) {
    PackedMatrix matrix = random_matrix(format, 3, 64, 1);
    std::vector<float> expected = dequantize(matrix);
    for (float& value : expected) value *= 0.25F;
    matrix.multiplier = 0.25F;
    EXPECT_TRUE(RowSource({matrix}).has_row_scales());
    EXPECT_TRUE(same_bits(dequantize(matrix), expected));
  }
}

TEST(RowSource, ReadsAtAnyAlignment) {
  for (const FormatInfo& info : all_formats()) {
    const PackedMatrix matrix = random_matrix(info.format, 3, 256, 1);
    std::vector<std::byte> shifted(matrix.data.size() + 1);
    std::ranges::copy(matrix.data, shifted.begin() + 1);
    PackedMatrix odd = matrix;
    odd.data = std::span(shifted).subspan(1);
    EXPECT_TRUE(same_bits(dequantize(odd), dequantize(matrix))) << info.name;
  }
}

}  // namespace
}  // namespace packdot
