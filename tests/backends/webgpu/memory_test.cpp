// Buffers, transfers and faults.
#include <numeric>
#include <thread>

#include "backends/webgpu/gpu.h"
#include "backends/webgpu/webgpu_test.h"
#include "packdot/error.h"
#include "runtime/transfer.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using enum DType;

class WebGpuMemory : public WebGpuTest {};

TEST_F(WebGpuMemory, TransfersStartAndEndAtAnyByte) {
  std::vector<std::byte> expected(64, std::byte{0xEE});
  const Buffer buffer = device().allocate(U8, 1, 64);
  const auto part = [&](int first, int count) { return buffer.tensor().slice_cols(first, count); };
  device().upload(buffer, expected);
  int value = 0;
  for (int first = 0; first < 5; ++first) {
    for (int count = 1; count < 11; ++count) {
      const std::span<std::byte> bytes = std::span(expected).subspan(first, count);
      std::ranges::generate(bytes, [&] { return static_cast<std::byte>(++value); });
      device().upload(part(first, count), bytes);
      device().copy(part(32 + 3 * first, count), part(first, count));
      std::ranges::copy(bytes, &expected[32 + 3 * first]);

      std::vector<std::byte> actual(63 - first);
      device().download(part(first, 63 - first), actual);
      ASSERT_TRUE(std::ranges::equal(actual, std::span(expected).subspan(first, 63 - first)))
          << count << " bytes at " << first;
    }
  }
}

TEST_F(WebGpuMemory, CommandsEncodedAheadDoNothingOnceTheirProgramIsFreed) {
  const Buffer x = device().allocate(F32, 1, 4);
  device().upload(x, std::as_bytes(std::span<const float>({1, 2, 3, 4})));
  {
    Program doubling = device().record({WeightedSum{.x = x, .y = x, .a = 2}});
    for (int i = 0; i < 3; ++i) doubling.run();
  }
  EXPECT_EQ(to_host(device(), x), (std::vector<float>{8, 16, 24, 32}));
}

TEST_F(WebGpuMemory, TransfersOutgrowTheStagingMemoryAndABinding) {
  const Device small = variant("bind=4096");
  std::vector<float> values(10'000'000);
  std::iota(values.begin(), values.end(), 0.0F);
  const Buffer copy = small.allocate(F32, 1, std::ssize(values));
  small.copy(copy, to_device(small, values));
  EXPECT_TRUE(to_host(small, copy) == values);
}

TEST_F(WebGpuMemory, OnlyTensorsOfOneBufferCanOverlap) {
  // Were handles addresses, buffers this large would reach into each other.
  const Buffer x = device().allocate(F32, 1024, 1024);
  const Buffer y = device().allocate(F32, 1024, 1024);
  EXPECT_EQ(device().describe(WeightedSum{x, y}), "weighted_sum");
  const WeightedSum shifted = {x.tensor().slice_rows(0, 8), x.tensor().slice_rows(1, 8)};
  EXPECT_TRUE(refuses([&] { device().run(shifted); }, "y overlaps x"));
}

TEST_F(WebGpuMemory, RefusesMemoryThatIsNotItsOwn) {
  std::vector<float> host(8);
  const Buffer own = device().allocate(F32, 1, 8);
  const Tensor freed = device().allocate(F32, 1, 8);
  for (const Tensor& x : {Tensor{host.data(), F32, 1, 8}, freed}) {
    EXPECT_TRUE(refuses([&] { device().run(WeightedSum{x, own}); }, "that it has allocated"));
  }
  Tensor beyond = own;
  beyond.offset = 4;
  EXPECT_TRUE(refuses([&] { to_host(device(), beyond); }, "ends at byte 36 of a buffer of 32"));
}

TEST_F(WebGpuMemory, AFailedAllocationLeavesTheDeviceUsable) {
  for (const Device& each : {device(), variant("baseline")}) {
    EXPECT_THROW(each.allocate(U8, 1 << 20, 1 << 20), OutOfMemory);
    EXPECT_EQ(to_host(each, to_device(each, std::vector{1.5F})), std::vector{1.5F});
  }
  EXPECT_TRUE(refuses([&] { variant("baseline").allocate(U8, 257, 1 << 20); },
                      "largest buffer, 268435456"));
}

TEST_F(WebGpuMemory, ALostDeviceIsAnError) {
  const Device doomed = variant("bind=512");
  const Buffer x = to_device(doomed, std::vector(4, 1.0F));
  const Program program = doomed.record({WeightedSum{x, x, 2}});
  program.run();
  wgpuDeviceDestroy(static_cast<webgpu::Memory*>(x.tensor().memory)->gpu->device());
  EXPECT_TRUE(refuses([&] { program.run(); }, "the WebGPU device was lost"));
  EXPECT_TRUE(refuses([&] { to_host(doomed, x); }, "the WebGPU device was lost"));
  EXPECT_TRUE(refuses([&] { doomed.allocate(F32, 1, 1); }, "the WebGPU device was lost"));
  const Device again = variant("bind=512");
  EXPECT_EQ(to_host(again, to_device(again, std::vector{2.5F})), std::vector{2.5F});
}

TEST_F(WebGpuMemory, ThreadsWithADeviceEachShareTheGpu) {
  const auto count_to = [name = device().info().name](float step) {
    const Device own = Device::open(name);
    const Buffer sum = to_device(own, std::vector{0.0F});
    for (int i = 1; i <= 50; ++i) {
      own.run(WeightedSum{sum, sum, 1, to_device(own, std::vector{1.0F}), step});
      EXPECT_EQ(to_host(own, sum), std::vector{static_cast<float>(i) * step});
    }
  };
  const std::jthread first(count_to, 1.0F);
  const std::jthread second(count_to, 3.0F);
}

TEST_F(WebGpuMemory, NamesAreChecked) {
  EXPECT_EQ(Device::open("WebGPU:baseline").info().name, "webgpu:0:baseline");
  EXPECT_TRUE(refuses([] { Device::open("webgpu:99"); }, "there is no device webgpu:99"));
  for (const char* name :
       {"webgpu:fast", "webgpu:-1", "webgpu:0:bind=", "webgpu:bind=1", "webgpu:submit=0"}) {
    EXPECT_TRUE(refuses([&] { Device::open(name); }, "the form is")) << name;
  }
  EXPECT_FALSE(Device::open("auto").uses_handles());
}

}  // namespace
}  // namespace packdot
