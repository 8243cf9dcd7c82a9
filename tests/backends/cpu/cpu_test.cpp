// What the CPU back end promises beyond the op cases that every device runs.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "backends/cpu/backend.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

class CpuTarget : public OnEveryDevice {};
INSTANTIATE_TEST_SUITE_P(, CpuTarget, testing::ValuesIn(kCpuBackend.list()), device_name);

constexpr int64_t kCols = 1280;
/// The most tokens that are never divided among tasks. Every target unpacks a tile for so many.
constexpr int64_t kUndivided = 63;

Tensor view(std::vector<float>& values, int64_t cols) {
  return {values.data(), DType::F32, std::ssize(values) / cols, cols};
}

std::vector<float> random_values(int64_t count) {
  std::minstd_rand random;
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

std::vector<float> multiply(const Device& device, const Matrix& weights, const Tensor& x) {
  std::vector<float> y(x.rows * weights.rows());
  device.run(Linear{.x = x, .weights = weights, .y = view(y, weights.rows())});
  return y;
}

TEST(CpuDevices, TheBestAvailableIsTheDefault) {
  const std::vector<DeviceInfo> devices = kCpuBackend.list();
  EXPECT_TRUE(devices.back().name == "cpu:portable" || devices.size() == 1);
  EXPECT_EQ(Device::open("cpu").info().name,
            std::ranges::find_if(devices, &DeviceInfo::available)->name);
  for (const DeviceInfo& device : devices) {
    if (device.available) {
      EXPECT_EQ(Device::open(device.name).info().name, device.name);
    } else {
      EXPECT_TRUE(refuses([&] { Device::open(device.name); }, device.description));
    }
  }
  EXPECT_TRUE(refuses([&] { Device::open("cpu:mmx"); }, devices.back().name));
}

TEST_P(CpuTarget, WeightsTakeLittleMoreRoomThanInTheFile) {
  for (const FormatInfo& format : all_formats()) {
    const PackedMatrix weights = random_matrix(format.format, 64, kCols, 1);
    const bool base3 = format.format == Format::TQ1_0 || format.format == Format::PTQ1_0;
    const double limit = base3 ? 64 * kCols * 2.125 / 8 : 1.1 * weights.nbytes();
    EXPECT_LE(device().load(weights).nbytes(), limit) << format.name;
  }
}

TEST_P(CpuTarget, ATokensResultDependsOnNeitherBatchNorThreads) {
  constexpr int64_t kRows = 45;
  std::vector<float> values = random_values(67 * kCols);
  const Tensor x = view(values, kCols);
  const Device three = Device::open(GetParam().name, {.threads = 3});
  const Device one = Device::open(GetParam().name, {.threads = 1});
  for (const FormatInfo& format : all_formats()) {
    const PackedMatrix packed = random_matrix(format.format, kRows, kCols, 1);
    const std::vector<float> together = multiply(three, three.load(packed), x);
    const Matrix weights = one.load(packed);
    EXPECT_EQ(multiply(one, weights, x.slice_rows(0, kUndivided)),
              std::vector(together.begin(), together.begin() + kUndivided * kRows))
        << format.name;
    for (const int64_t m : {0, 41, 66}) {
      const auto row = together.begin() + m * kRows;
      EXPECT_EQ(multiply(one, weights, x.slice_rows(m, 1)), std::vector(row, row + kRows))
          << format.name << ", token " << m;
    }
  }
}

TEST_P(CpuTarget, ActivationsThatAreNotFiniteSpoilTheirTokenAlone) {
  constexpr int64_t kRows = 20;
  std::vector<float> x = random_values(9 * kCols);
  x[1 * kCols + 700] = std::numeric_limits<float>::quiet_NaN();
  x[2 * kCols + 3] = -HUGE_VALF;
  x[9 * kCols - 1] = HUGE_VALF;
  for (const FormatInfo& format : all_formats()) {
    const Matrix weights = device().load(random_matrix(format.format, kRows, kCols, 1));
    const std::vector<float> y = multiply(device(), weights, view(x, kCols));
    for (int64_t i = 0; i < std::ssize(y); ++i) {
      const int64_t m = i / kRows;
      ASSERT_EQ(std::isfinite(y[i]), m != 1 && m != 2 && m != 8) << format.name << ", token " << m;
    }
  }
}

/// Equal activations quantise to ±127 exactly, and equal bytes give a group the same extreme code
/// throughout, so the 16-bit sums reach their limits.
TEST_P(CpuTarget, ExtremeCodesDoNotOverflow) {
  std::vector<float> x(kUndivided * kCols, 1.0F);
  std::fill_n(x.begin(), 4 * kCols, -1.0F);
  for (const FormatInfo& format : all_formats()) {
    if (!scheme_of(layout_of(random_matrix(format.format, 1, kCols, 1)).scheme)
             .has_integer_levels())
      continue;
    for (const int byte : {0x00, 0x77, 0x7F, 0x80, 0xFF}) {
      PackedMatrix packed = random_matrix(format.format, 1, kCols, 1);
      std::vector<std::byte> bytes(packed.data.begin(), packed.data.end());
      packed.data = bytes;
      // A byte that changes more than eight weights belongs to a scale, and is put back.
      std::vector<float> weights = dequantize(packed);
      for (std::byte& each : std::span(bytes).first(std::min<size_t>(bytes.size(), 300))) {
        const std::byte before = std::exchange(each, static_cast<std::byte>(byte));
        std::vector<float> changed = dequantize(packed);
        int count = 0;
        for (int64_t k = 0; k < kCols; ++k) count += changed[k] != weights[k] ? 1 : 0;
        if (count > 8) {
          each = before;
        } else {
          weights = std::move(changed);
        }
      }
      double sum = 0;
      double largest = 0;
      for (const float weight : weights) {
        sum += weight;
        largest = std::max<double>(largest, std::abs(weight));
      }
      const std::vector<float> y = multiply(device(), device().load(packed), view(x, kCols));
      for (size_t m = 0; m < y.size(); ++m) {
        ASSERT_NEAR(y[m], x[m * kCols] * sum, 1e-6 * kCols * largest)
            << format.name << ", byte " << byte;
      }
    }
  }
}

}  // namespace
}  // namespace packdot
