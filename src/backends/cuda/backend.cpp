#include "backends/cuda/backend.h"

#include <algorithm>
#include <bit>
#include <type_traits>

#include "backends/cuda/encoder.h"
#include "backends/cuda/repack.h"
#include "core/check.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

class GraphReplay final : public Replay {
 public:
  /// Captures what `queue` puts on the device's stream.
  template <class Queue>
  GraphReplay(const Gpu& gpu, Queue queue) : gpu_(gpu) {
    const DeviceScope scope(gpu.index());
    check_cuda(cudaStreamBeginCapture(gpu.stream(), cudaStreamCaptureModeThreadLocal),
               "recording a graph");
    try {
      queue();
    } catch (...) {
      end_capture();
      throw;
    }
    const Owned<cudaGraph_t> graph = end_capture();
    if (!graph) check_cuda(cudaGetLastError(), "recording a graph");
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, graph.get(), 0), "preparing a graph");
    executable_.reset(executable);
  }

  void run() override {
    const DeviceScope scope(gpu_.index());
    check_cuda(cudaGraphLaunch(executable_.get(), gpu_.stream()), "launching a graph");
  }

 private:
  Owned<cudaGraph_t> end_capture() {
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(gpu_.stream(), &graph);
    return {graph, cudaGraphDestroy};
  }

  const Gpu& gpu_;
  Owned<cudaGraphExec_t> executable_{nullptr, cudaGraphExecDestroy};
};

DeviceInfo describe_device(int index) {
  cudaDeviceProp device{};
  check_cuda(cudaGetDeviceProperties(&device, index), "querying the device");
  const bool supported = device.major >= 8;
  return {fmt::format("cuda:{}", index),
          fmt::format("{}, sm_{}{}, {} GiB{}", device.name, device.major, device.minor,
                      device.totalGlobalMem >> 30, supported ? "" : ": needs sm_80 or newer"),
          supported};
}

void encode_any(Encoder& encoder, const Op& op) {
  std::visit(
      [&](const auto& each) {
        if constexpr (requires { encode(encoder, each); }) {
          encode(encoder, each);
        } else {
          fail("{}: cuda has no kernel for this op; use the cpu device", name_of(op));
        }
      },
      op);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, const DeviceOptions& options) : gpu_(index), threads_(options.threads) {}

  DeviceInfo info() const override { return describe_device(gpu_.index()); }

  std::shared_ptr<void> allocate(size_t bytes) override { return gpu_.allocate(bytes); }
  void upload(const Tensor& to, std::span<const std::byte> from) override {
    gpu_.upload(to.row(0), from);
  }
  void download(const Tensor& from, std::span<std::byte> to) override {
    gpu_.download(from.row(0), to);
  }
  void synchronize() override { gpu_.synchronize(); }

  std::unique_ptr<const Weights> load(const RowSource& source) override {
    return std::make_unique<TiledWeights>(gpu_, source, threads_);
  }

  size_t workspace_bytes(const Op& op) const override { return dry_run(op).workspace_bytes(); }
  std::string describe(const Op& op) const override { return dry_run(op).description(); }

  void run(std::span<const Op> ops, const Launch& launch) override {
    const DeviceScope scope(gpu_.index());
    cudaStream_t stream = launch.stream ? static_cast<cudaStream_t>(launch.stream) : gpu_.stream();
    for (const Op& op : ops) {
      Encoder encoder(gpu_, stream, launch.workspace.row(0));
      encode_any(encoder, op);
    }
  }

  std::unique_ptr<Replay> prepare(std::span<const Op> ops, const Tensor& workspace) override {
    return std::make_unique<GraphReplay>(gpu_, [&] { run(ops, {.workspace = workspace}); });
  }

  int64_t batch_bucket(int64_t rows) const override {
    constexpr int64_t kStep = 32;
    if (rows > kStep) return round_up(rows, kStep);
    return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  }

 private:
  Encoder dry_run(const Op& op) const {
    Encoder encoder(gpu_);
    encode_any(encoder, op);
    return encoder;
  }

  Gpu gpu_;
  int threads_;
};

std::vector<DeviceInfo> list() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    return {{"cuda", driver == 0 ? "no NVIDIA driver found" : cudaGetErrorString(status), false}};
  }
  std::vector<DeviceInfo> devices(count);
  for (int index = 0; index < count; ++index) devices[index] = describe_device(index);
  return devices;
}

std::shared_ptr<Backend> open(std::string_view variant, const DeviceOptions& options) {
  const std::vector<DeviceInfo> devices = list();
  auto chosen = std::ranges::find_if(devices, [&](const DeviceInfo& device) {
    return variant.empty() ? device.available : device.name == fmt::format("cuda:{}", variant);
  });
  if (chosen == devices.end()) {
    check(!devices.front().available, "there is no device cuda:{}; the last is {}", variant,
          devices.back().name);
    chosen = devices.begin();
  }
  check(chosen->available, "cannot use {}: {}", chosen->name, chosen->description);
  return std::make_shared<CudaBackend>(static_cast<int>(chosen - devices.begin()), options);
}

}  // namespace
}  // namespace packdot::cuda

const packdot::BackendFactory packdot::kCudaBackend = {"cuda", cuda::list, cuda::open};
