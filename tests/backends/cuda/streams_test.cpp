// What a caller with its own streams, graphs and memory relies on.
#include <cuda_runtime_api.h>

#include <thread>

#include "backends/cuda/cuda_test.h"
#include "core/floats.h"
#include "ops/linear_case.h"
#include "runtime/page_pool.h"
#include "support/refusal.h"

namespace packdot {
namespace {

/// Ops that each need the one before, and that reuse buffers and the workspace as a model does.
std::vector<Op> chain(Stage& stage, int64_t rows = 2) {
  constexpr int64_t kWidth = 2048;
  Random random(1);
  const Tensor x = stage.out(activations(DType::F32, rows, kWidth));
  const Tensor hidden = stage.out(Array::poison(DType::BF16, rows, kWidth));
  const Norm norm = {stage.in(Array::random(random, DType::F32, 1, kWidth, 0.5, 1.5))};
  const Matrix up = stage.device().load(random_matrix(Format::Q4_K, 2 * kWidth, kWidth, 1));
  const Matrix down = stage.device().load(std::vector{
      random_matrix(Format::Q6_K, kWidth - 32, kWidth, 2),
      random_matrix(Format::Q4_K, 16, kWidth, 3), random_matrix(Format::Q8_0, 16, kWidth, 4)});
  std::vector<Op> ops;
  for (int layer = 0; layer < 20; ++layer) {
    ops.emplace_back(Linear{.x = x, .weights = up, .y = hidden, .norm = norm, .swiglu = true});
    ops.emplace_back(Linear{.x = hidden, .weights = down, .y = x, .residual = x});
  }
  return ops;
}

/// The bytes that the ops leave when no two kernels of different ops can overlap.
auto run_one_by_one(const Stage& stage, const std::vector<Op>& ops) {
  for (const Op& op : ops) {
    stage.device().run(op);
    stage.device().synchronize();
  }
  auto result = stage.snapshot();
  stage.reset();
  stage.device().synchronize();
  return result;
}

TEST_F(OnCuda, OverlappedLaunchesKeepTheirOrder) {
  for (const int64_t rows : {2, 20, 300}) {
    Stage stage(device());
    const std::vector<Op> ops = chain(stage, rows);
    const auto expected = run_one_by_one(stage, ops);
    const Program program = device().record(ops);
    for (int i = 0; i < 10; ++i) {
      stage.reset();
      program.run();
      ASSERT_TRUE(stage.snapshot() == expected);
    }
  }
}

TEST_F(OnCuda, OpsCanBeCapturedOnTheCallersStream) {
  Stage stage(device());
  const std::vector<Op> ops = chain(stage);
  const auto expected = run_one_by_one(stage, ops);
  const auto untouched = stage.snapshot();
  const auto bytes = static_cast<int64_t>(device().workspace_bytes(ops.front()));
  const Buffer workspace = device().allocate(DType::U8, 1, bytes);

  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  // In this mode, allocating or waiting anywhere in the process breaks the capture.
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  for (const Op& op : ops) device().run(op, {stream, workspace});
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  EXPECT_TRUE(stage.snapshot() == untouched);

  ASSERT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
  ASSERT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  EXPECT_TRUE(stage.snapshot() == expected);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
}

TEST_F(OnCuda, PinnedMemoryMayBeReusedAfterAnUpload) {
  constexpr int64_t kBytes = 1 << 24;
  const Buffer buffer = device().allocate(DType::U8, 1, kBytes);
  void* pinned = nullptr;
  ASSERT_EQ(cudaMallocHost(&pinned, kBytes), cudaSuccess);
  const std::span host(static_cast<std::byte*>(pinned), kBytes);
  std::ranges::fill(host, std::byte{1});
  device().upload(buffer, host);
  host.back() = std::byte{2};
  device().download(buffer, host);
  EXPECT_EQ(host.back(), std::byte{1});
  cudaFreeHost(pinned);
}

TEST_F(OnCuda, OutputsMayNumberMoreThanTwoToThe31) {
  constexpr int64_t kRows = 33000, kOutputs = 66000, kInputs = 64;
  size_t free = 0, total = 0;
  ASSERT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  if (free < size_t{5} << 30) GTEST_SKIP() << "needs 5 GiB of free device memory";
  const Buffer x = device().allocate(DType::F32, kRows, kInputs);
  const Buffer y = device().allocate(DType::BF16, kRows, kOutputs);
  std::vector<float> one_hot(kRows * kInputs);
  for (int64_t m = 0; m < kRows; ++m) one_hot[m * kInputs + m % kInputs] = 1;
  device().upload(x, std::as_bytes(std::span(one_hot)));
  const PackedMatrix weights = random_matrix(Format::BF16, kOutputs, kInputs, 1);
  device().run(Linear{x, device().load(weights), y});

  std::vector<uint16_t> last(kOutputs);
  device().download(y.tensor().slice_rows(kRows - 1, 1), std::as_writable_bytes(std::span(last)));
  const std::vector<float> values = dequantize(weights);
  for (int64_t n = 0; n < kOutputs; ++n) {
    ASSERT_EQ(bf16_to_f32(last[n]), values[n * kInputs + (kRows - 1) % kInputs]) << n;
  }
}

TEST_F(OnCuda, SmallMatricesTakeLittleMoreThanTheirSize) {
  // Free memory would also count other processes.
  const auto reserved = [] {
    cudaMemPool_t pool = nullptr;
    uint64_t bytes = 0;
    EXPECT_EQ(cudaDeviceGetMemPool(&pool, 0), cudaSuccess);
    EXPECT_EQ(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &bytes),
              cudaSuccess);
    return static_cast<double>(bytes);
  };
  const PackedMatrix weights = random_matrix(Format::Q1_0, 4096, 4096, 1);
  std::vector<Matrix> copies(200);
  const double before = reserved();
  for (Matrix& copy : copies) copy = device().load(weights);
  const auto size = static_cast<double>(copies.size() * weights.nbytes());
  EXPECT_NEAR(reserved() - before, size, 0.1 * size);
  copies.clear();
  EXPECT_EQ(reserved(), before);
}

TEST_F(OnCuda, ReservedMemoryIsCommittedInAnyOrder) {
  constexpr int64_t kRow = 3 << 19;
  const Buffer terabyte = device().reserve(DType::U8, (int64_t{1} << 40) / kRow, kRow);
  const auto row = [&](int64_t index) { return terabyte.tensor().slice_rows(index, 1); };
  const std::vector<int64_t> used = {5, terabyte.tensor().rows - 1, 1, 6, 0};
  for (const int64_t index : used) {
    device().commit(row(index));
    device().upload(row(index), std::vector(kRow, static_cast<std::byte>(index)));
  }
  device().commit(terabyte.tensor().slice_rows(0, 9));
  EXPECT_TRUE(refuses([&] { device().commit(terabyte); }, "out of memory"));
  std::vector<std::byte> bytes(kRow);
  for (const int64_t index : {3, 8}) device().download(row(index), bytes);
  for (const int64_t index : used) {
    device().download(row(index), bytes);
    EXPECT_EQ(std::ranges::count(bytes, static_cast<std::byte>(index)), kRow);
  }
}

TEST_F(OnCuda, APoolLargerThanTheDeviceGrowsUntilItIsRefused) {
  // A page takes 1 MiB in each array.
  const auto pool = std::make_shared<PagePool>(device(), PoolShape{1, 32, 256, 1 << 19});
  PageList pages(pool);
  pages.grow(100);
  EXPECT_TRUE(refuses([&] { pages.grow((1 << 25) - 100); }, "the KV cache cannot grow to"));
  EXPECT_EQ(pages.tokens(), 100);
  pages.grow(5000);
  std::vector<std::byte> key(512);
  device().download(pool->exact(0).values.slice_rows(int64_t{pages.exact().back()} * 32 * 64, 1),
                    key);
}

TEST_F(OnCuda, OneThreadRecordsWhileAnotherFreesMemory) {
  const PackedMatrix packed = random_matrix(Format::Q4_K, 256, 256, 1);
  const Buffer x = device().allocate(DType::BF16, 300, 256);
  const Buffer y = device().allocate(DType::BF16, 300, 256);
  const std::vector<Op> ops(200, Linear{x, device().load(packed), y});
  const std::jthread freeing([&](const std::stop_token& stop) {
    const Device other = Device::open(device().info().name);
    while (!stop.stop_requested()) {
      other.load(packed);
      other.allocate(DType::U8, 1, 1);
      other.reserve(DType::U8, 1, 1);
    }
  });
  for (int i = 0; i < 300; ++i) ASSERT_NO_THROW(device().record(ops).run());
  // A thread's first call is then one to the driver, for a tensor map.
  std::thread([&] { EXPECT_NO_THROW(device().run(ops[0])); }).join();
  device().synchronize();
}

TEST_F(OnCuda, RefusalsLeaveTheDeviceUsable) {
  EXPECT_TRUE(refuses([&] { device().allocate(DType::U8, 1 << 22, 1 << 22); }, "out of memory"));
  EXPECT_TRUE(refuses([] { Device::open("cuda:99"); }, "there is no device cuda:99"));
  EXPECT_NO_THROW(device().allocate(DType::U8, 1, 1));
  EXPECT_NO_THROW(device().synchronize());
}

}  // namespace
}  // namespace packdot
