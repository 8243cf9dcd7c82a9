// Statuses, messages, structs that grow, and packed matrices.
#include <algorithm>
#include <cstddef>
#include <thread>
#include <vector>

#include "capi/calls.h"
#include "packdot/format.h"

namespace packdot {
namespace {

std::vector<float> ramp(size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % 37) - 11;
  return values;
}

std::vector<float> values_of(const packdot_packed* packed, size_t count) {
  std::vector<float> values(count);
  EXPECT_TRUE(succeeds(packdot_dequantize(packed, values.data(), count)));
  return values;
}

TEST(CApi, EveryFormatQuantisesAsInCppAndSurvivesItsArrays) {
  const std::vector<float> values = ramp(3 * 512);
  size_t index = 0;
  for (; const char* name = packdot_format_name(index); ++index) {
    SCOPED_TRACE(name);
    const PackedMatrix expected = quantize(values, 3, 512, parse_format(name));
    const auto packed =
        made(packdot_packed_free, packdot_quantize, values.data(), 3, 512, name, nullptr);
    auto arrays = sized(packdot_arrays{});
    ASSERT_TRUE(succeeds(packdot_packed_arrays(packed.get(), &arrays)));
    const auto view = made(packdot_packed_free, packdot_packed_view, &arrays);
    EXPECT_EQ(values_of(view.get(), 3 * 512), dequantize(expected));
    const auto rows = made(packdot_packed_free, packdot_packed_rows, view.get(), 1, 2);
    const auto part = made(packdot_packed_free, packdot_packed_cols, rows.get(), 256, 256);
    EXPECT_EQ(values_of(part.get(), 512),
              dequantize(slice_cols(slice_rows(expected, 1, 2), 256, 256)));
  }
  EXPECT_EQ(index, std::ranges::count(all_formats(), false, &FormatInfo::read_only));
}

TEST(CApi, ScalesAndBiasesMayBeBf16) {
  const std::vector<uint8_t> codes(16, 0x31);
  const uint16_t two = 0x4000, one = 0x3F80;
  const auto arrays = sized(packdot_arrays{.format = "q4_affine",
                                           .rows = 1,
                                           .cols = 32,
                                           .data = codes.data(),
                                           .data_bytes = codes.size(),
                                           .scales = &two,
                                           .scale_bytes = 2,
                                           .zeros = &one,
                                           .zero_bytes = 2,
                                           .group = 32,
                                           .bf16_scales = true});
  const auto view = made(packdot_packed_free, packdot_packed_view, &arrays);
  const std::vector<float> values = values_of(view.get(), 32);
  EXPECT_EQ(values[0], 3);
  EXPECT_EQ(values[31], 7);
}

TEST(CApi, AFailureGivesAStatusAMessageAndNoHandle) {
  const std::vector<float> values = ramp(64);
  auto* packed = reinterpret_cast<packdot_packed*>(&packdot_format_name);
  EXPECT_TRUE(fails(packdot_quantize(values.data(), 1, 64, "q4_k", nullptr, &packed), PACKDOT_ERROR,
                    "multiple of 256"));
  EXPECT_EQ(packed, nullptr);
  EXPECT_TRUE(
      fails(packdot_quantize(values.data(), -1, 64, "f16", nullptr, &packed), PACKDOT_ERROR, "-1"));
  EXPECT_TRUE(fails(packdot_quantize(nullptr, 1, 64, "f16", nullptr, &packed),
                    PACKDOT_INVALID_ARGUMENT, "values is null"));
  EXPECT_TRUE(fails(packdot_quantize(values.data(), 1, 64, "f16", nullptr, nullptr),
                    PACKDOT_INVALID_ARGUMENT, "result"));
  packdot_checkpoint* checkpoint = nullptr;
  EXPECT_TRUE(fails(packdot_checkpoint_open("absent.gguf", nullptr, &checkpoint), PACKDOT_ERROR,
                    "absent.gguf"));

  const auto device = made(packdot_device_free, packdot_device_open, "cpu", nullptr);
  packdot_buffer* buffer = nullptr;
  EXPECT_TRUE(fails(packdot_buffer_new(device.get(), 9, 1, 1, &buffer), PACKDOT_INVALID_ARGUMENT,
                    "type 9"));
#ifndef __SANITIZE_ADDRESS__
  EXPECT_TRUE(fails(packdot_buffer_new(device.get(), PACKDOT_U8, 1 << 30, 1 << 29, &buffer),
                    PACKDOT_OUT_OF_MEMORY, "cannot allocate"));
#endif
}

TEST(CApi, EachThreadHasItsOwnLastError) {
  packdot_device* device = nullptr;
  packdot_device_open("first", nullptr, &device);
  std::thread([&] {
    EXPECT_STREQ(packdot_last_error(), "");
    EXPECT_TRUE(fails(packdot_device_open("second", nullptr, &device), PACKDOT_ERROR, "second"));
  }).join();
  EXPECT_TRUE(fails(PACKDOT_ERROR, PACKDOT_ERROR, "first"));
}

TEST(CApi, StructsMayBeOlderOrNewerThanTheLibrary) {
  const std::vector<float> values = ramp(128);
  const auto group_with = [&](const packdot_quantize_options& options) {
    const auto packed =
        made(packdot_packed_free, packdot_quantize, values.data(), 1, 128, "q4_zp", &options);
    auto arrays = sized(packdot_arrays{});
    packdot_packed_arrays(packed.get(), &arrays);
    return arrays.group;
  };
  EXPECT_EQ(group_with({.size = offsetof(packdot_quantize_options, group), .group = 64}), 32);
  struct {
    packdot_quantize_options known;
    int64_t later;
  } newer = {{.size = sizeof newer, .group = 64}, 0};
  EXPECT_EQ(group_with(newer.known), 64);

  packdot_packed* packed = nullptr;
  const auto status = [&] {
    return packdot_quantize(values.data(), 1, 128, "f16", &newer.known, &packed);
  };
  newer.later = 1;
  EXPECT_TRUE(fails(status(), PACKDOT_INVALID_ARGUMENT, "does not have"));
  newer.known.size = 0;
  EXPECT_TRUE(fails(status(), PACKDOT_INVALID_ARGUMENT, "set it to the sizeof"));

  const auto dense =
      made(packdot_packed_free, packdot_quantize, values.data(), 1, 128, "f16", nullptr);
  packdot_arrays older = {.size = offsetof(packdot_arrays, cols), .cols = -1};
  ASSERT_TRUE(succeeds(packdot_packed_arrays(dense.get(), &older)));
  EXPECT_EQ(older.rows, 1);
  EXPECT_EQ(older.cols, -1);
}

}  // namespace
}  // namespace packdot
