#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/best_device.h"
#include "runtime/program_cache.h"
#include "support/devices.h"
#include "support/refusal.h"
#include "support/warnings.h"

namespace packdot {
namespace {

using enum DType;

template <class T>
Buffer upload(const Device& device, DType type, int64_t rows, const std::vector<T>& values) {
  Buffer buffer = device.allocate(type, rows, std::ssize(values) / rows);
  device.upload(buffer, std::as_bytes(std::span(values)));
  return buffer;
}

std::vector<float> download(const Device& device, const Tensor& tensor) {
  std::vector<float> values(tensor.rows * tensor.cols);
  device.download(tensor, std::as_writable_bytes(std::span(values)));
  return values;
}

TEST(DeviceChoice, AutoTakesTheFirstThatWorks) {
  const std::vector<DeviceInfo> devices = list_devices();
  EXPECT_EQ(devices.back().name, "reference");
  const std::string first = std::ranges::find_if(devices, &DeviceInfo::available)->name;
  EXPECT_TRUE(Device::open().info().name.starts_with(first.substr(0, first.find(':'))));
  EXPECT_EQ(Device::open("Reference").info().name, "reference");
}

TEST(DeviceChoice, RefusalsGiveTheReason) {
  EXPECT_TRUE(refuses([] { Device::open("tpu"); }, "unknown device 'tpu': choose from auto, cuda"));
  EXPECT_TRUE(refuses([] { Device::open("reference:1"); }, "reference:1"));
  EXPECT_TRUE(refuses([] { Device::open("reference", {.threads = -1}); }, "not -1"));
  for (const DeviceInfo& info : list_devices()) {
    if (info.available) continue;
    EXPECT_TRUE(refuses([&] { Device::open(info.name); }, info.description)) << info.name;
  }
}

PACKDOT_DEVICE_SUITE(Runtime);

TEST_P(Runtime, CopiesWholeContiguousTensors) {
  const Buffer buffer = upload<float>(device(), F32, 3, {1, 2, 3, 4, 5, 6});
  const Tensor& tensor = buffer;
  EXPECT_EQ(download(device(), tensor.slice_rows(1, 2)), (std::vector<float>{3, 4, 5, 6}));
  EXPECT_TRUE(refuses([&] { download(device(), tensor.slice_cols(0, 1)); }, "must be contiguous"));
  const std::byte few[3] = {};
  EXPECT_TRUE(
      refuses([&] { device().upload(buffer, few); }, "upload: the tensor has 24 bytes, not 3"));
  EXPECT_TRUE(refuses([&] { device().allocate(F32, -1, 2); }, "[-1, 2] is not a possible shape"));
  EXPECT_TRUE(
      refuses([&] { device().allocate(F32, 1LL << 40, 1LL << 40); }, "not a possible shape"));
}

TEST_P(Runtime, StacksPartsIntoSegments) {
  const PackedMatrix q4 = random_matrix(Format::Q4_0, 64, 1024, 1);
  const PackedMatrix q8 = random_matrix(Format::Q8_0, 64, 1024, 2);
  const Matrix same = device().load(std::vector{q4, q4});
  EXPECT_TRUE(same.uniform());
  EXPECT_EQ(same.rows(), 128);
  EXPECT_EQ(same.cols(), 1024);
  EXPECT_GE(same.nbytes(), 2 * q4.nbytes());
  EXPECT_LE(same.nbytes(), 2 * q4.nbytes() * 11 / 10);
  EXPECT_FALSE(device().load(std::vector{q4, q8}).uniform());

  const auto load = [&](const std::vector<PackedMatrix>& parts) { device().load(parts); };
  EXPECT_TRUE(refuses([&] { load({}); }, "load: there are no parts"));
  EXPECT_TRUE(refuses(
      [&] {
        load({q4, random_matrix(Format::Q4_0, 4, 32, 1)});
      },
      "parts of 1024 and 32 columns"));
}

TEST_P(Runtime, OpsWithoutRowsDoNothing) {
  const Linear op = {Tensor{nullptr, F32, 0, 32},
                     device().load(random_matrix(Format::Q4_0, 4, 32, 1)),
                     Tensor{nullptr, F32, 0, 4}};
  EXPECT_EQ(device().workspace_bytes(op), 0);
  EXPECT_NO_THROW(device().run(op));
  EXPECT_NO_THROW(device().record({op}).run());
  EXPECT_TRUE(refuses([] { Program().run(); }, "never recorded"));
}

TEST_P(Runtime, ChecksTheWorkspace) {
  const Buffer x = upload(device(), F32, 40, std::vector<float>(40 * 256));
  const Buffer y = device().allocate(F32, 40, 8);
  const Linear op = {x, device().load(random_matrix(Format::Q4_K, 8, 256, 1)), y};
  const auto needed = static_cast<int64_t>(device().workspace_bytes(op));
  const Buffer room = device().allocate(U8, 1, needed + 16);
  const auto run_in = [&](const Tensor& workspace) { device().run(op, {.workspace = workspace}); };
  EXPECT_TRUE(refuses([&] { run_in(room.tensor().slice_cols(16, needed)); }, "aligned to 256"));
  EXPECT_TRUE(refuses([&] { device().record({op}, x); }, "record: the workspace must be u8"));
  if (needed > 0) {
    EXPECT_TRUE(refuses([&] { run_in(room.tensor().slice_cols(0, needed - 1)); }, "at least"));
  }
}

TEST_P(Runtime, AProgramOutlivesItsDeviceAndMatrices) {
  Buffer ids, rows, y;
  Program program;
  {
    const Device own = Device::open(GetParam().name);
    std::vector<float> values = {1, 2, 3, 4};
    const Matrix matrix = own.load({Format::F32, 2, 2, std::as_bytes(std::span(values))});
    std::ranges::fill(values, 0);
    ids = upload<int32_t>(own, I32, 1, {1});
    rows = own.allocate(F32, 1, 2);
    y = own.allocate(F32, 1, 2);
    program = own.record({Embed{matrix, ids, rows}, Linear{rows, matrix, y}});
    own.synchronize();
  }
  program.run();
  program = {};
  EXPECT_EQ(download(device(), y), (std::vector<float>{11, 25}));
}

TEST(BestDevice, IsTheGpuUnlessThatRefusesTheModel) {
  struct Auto : Device {
    static std::optional<Device> for_models() { return Device::open("reference"); }
  };
  const Auto device = {Device::open("cpu")};
  const auto taken = [&](std::string_view refusing) {
    return load_on_best(device, [&](const Device& on) {
      check(refusing.find(on.info().name) == std::string_view::npos, "{} lacks an op",
            on.info().name);
      return on.info().name;
    });
  };
  const std::string cpu = device.info().name;
  EXPECT_EQ(warnings_of([&] { EXPECT_EQ(taken(""), "reference"); }), "");
  EXPECT_TRUE(warnings_of([&] {
                EXPECT_EQ(taken("reference"), cpu);
              }).ends_with("reference lacks an op\n"));
  // What neither takes is no fault of the GPU.
  EXPECT_EQ(warnings_of(
                [&] { EXPECT_TRUE(refuses([&] { taken("reference " + cpu); }, cpu + " lacks")); }),
            "");
  EXPECT_FALSE(Device::open("cpu").for_models());
}

TEST(ProgramCache, ForgetsTheLeastRecentlyUsed) {
  ProgramCache<int> cache(Device::open("reference"), 2);
  std::vector<int> recorded;
  for (const int key : {1, 2, 1, 3, 1, 2, 2}) {
    cache.get(key, [&] {
      recorded.push_back(key);
      return std::vector<Op>();
    });
  }
  EXPECT_EQ(recorded, (std::vector{1, 2, 3, 2}));
}

}  // namespace
}  // namespace packdot
