// Weights on their way to a device and back.
#include "support/matrices.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "packdot/interrupt.h"
#include "runtime/transfer.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(Matrices);

TEST_P(Matrices, UnloadGivesTheSameWeightsInTheSameFormats) {
  for (const float multiplier : {1.0F, 0.3F}) {
    for (PackedMatrix matrix : matrices_of_every_kind(37)) {
      SCOPED_TRACE(format_info(matrix.format).name);
      matrix.multiplier = multiplier;
      const std::vector<PackedMatrix> parts = device().unload(device().load(matrix));
      ASSERT_EQ(parts.size(), 1);
      EXPECT_EQ(parts[0].format, matrix.format);
      EXPECT_EQ(dequantize(parts[0]), dequantize(matrix));
    }
  }
}

TEST_P(Matrices, WhatAQuantiserWroteComesBackByteForByte) {
  const PackedMatrix floats = random_matrix(Format::F32, 21, 512, 1);
  for (const FormatInfo& info : all_formats()) {
    const PackedMatrix matrix =
        info.read_only ? random_matrix(info.format, 21, 512, 1) : quantize(floats, info.format);
    const PackedMatrix back = device().unload(device().load(matrix)).at(0);
    for (const auto array : {&PackedMatrix::data, &PackedMatrix::scales, &PackedMatrix::zeros}) {
      EXPECT_TRUE(std::ranges::equal(back.*array, matrix.*array)) << info.name;
    }
  }
}

TEST_P(Matrices, WeightsTakeLittleMoreRoomThanInTheFile) {
  for (const FormatInfo& info : all_formats()) {
    if (info.format <= Format::W8A8) continue;
    const PackedMatrix weights = random_matrix(info.format, 64, 4096, 1);
    EXPECT_LE(device().load(weights).nbytes(), 1.15 * weights.nbytes()) << info.name;
  }
}

TEST_P(Matrices, EveryFiniteFp8CodeIsExact) {
  std::vector<uint8_t> codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  codes[0x7F] = codes[0xFF] = 0;
  const PackedMatrix matrix = {Format::F8_E4M3, 256, 1, std::as_bytes(std::span(codes))};
  const Buffer y = device().allocate(DType::F32, 1, 256);
  const Buffer x = to_device(device(), std::vector{1.0F});
  device().run(Linear{x, device().load(matrix), y});
  EXPECT_EQ(to_host(device(), y), dequantize(matrix));
  codes[5] = 0xFF;
  EXPECT_TRUE(refuses([&] { device().load({&matrix, 1}, {.finite = true}); }, "not finite"));
}

TEST_P(Matrices, AStackComesBackAsItsParts) {
  const std::vector<PackedMatrix> parts = {random_matrix(Format::Q4_K, 9, 256, 1),
                                           random_matrix(Format::Q4_K, 3, 256, 2),
                                           random_matrix(Format::Q6_K, 5, 256, 3)};
  const Matrix stack = device().load(parts);
  const std::vector<PackedMatrix> back = device().unload(stack);
  ASSERT_EQ(back.size(), parts.size());
  for (size_t i = 0; i < parts.size(); ++i) EXPECT_EQ(dequantize(back[i]), dequantize(parts[i]));
  EXPECT_TRUE(refuses([&] { stack.memory(); }, "one layout"));
  EXPECT_TRUE(refuses([&] { Device::open("reference").unload(stack); }, "another device"));
}

TEST_P(Matrices, AnAdoptedCopyMultipliesAlike) {
  if (GetParam().name == "reference" || device().uses_handles()) {
    const Matrix loaded = device().load(random_matrix(Format::Q4_0, 1, 32, 1));
    EXPECT_TRUE(refuses([&] { loaded.memory(); }, "does not share"));
    return;
  }
  for (const PackedMatrix& matrix : matrices_of_every_kind(37)) {
    SCOPED_TRACE(format_info(matrix.format).name);
    const auto product = [&](const Matrix& weights, int64_t rows) {
      std::vector<float> values(rows * matrix.cols);
      std::iota(values.begin(), values.end(), -300.0F);
      const Buffer x = to_device(device(), values, rows);
      const Buffer y = device().allocate(DType::F32, rows, matrix.rows);
      device().run(Linear{x, weights, y});
      return to_host(device(), y);
    };
    const Matrix loaded = device().load(matrix);
    const Buffer memory = device().allocate(DType::U8, 1, 16 + loaded.memory().cols);
    const Tensor copy = memory.tensor().slice_cols(16, loaded.memory().cols);
    device().copy(copy, loaded.memory());
    device().synchronize();
    const PackedMatrix like = without_arrays(matrix);
    for (const int64_t rows : {1, 70}) {
      EXPECT_EQ(product(device().adopt(like, copy), rows), product(loaded, rows));
    }
    EXPECT_TRUE(refuses([&] { device().adopt(like, copy.slice_cols(0, 64)); }, "not 64"));
    EXPECT_TRUE(refuses([&] { device().adopt(like, copy.slice_cols(4, 64)); }, "aligned"));
  }
}

TEST(Interrupt, CancelsOnlyWhileItsScopeLives) {
  struct Stop {};
  const Device device = Device::open("cpu", {.threads = 1});
  const PackedMatrix floats = random_matrix(Format::F32, 4, 256, 1);
  const Buffer x = to_device(device, std::vector<float>(256));
  const Buffer y = device.allocate(DType::F32, 1, 4);
  const Program program = device.record({Linear{x, device.load(floats), y}});
  {
    const InterruptScope scope([&] {
      program.run();  // the poll itself is not polled
      throw Stop();
    });
    EXPECT_THROW(quantize(floats, Format::Q4_K), Stop);
    EXPECT_THROW(device.load(floats), Stop);
    EXPECT_THROW(program.run(), Stop);
  }
  EXPECT_NO_THROW(program.run());
}

}  // namespace
}  // namespace packdot
