#include "backends/cuda/backend.h"

#include <algorithm>
#include <bit>
#include <type_traits>
#include <utility>

#include "backends/cuda/experts.h"
#include "backends/cuda/fetch.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/repack.h"
#include "backends/cuda/reservations.h"
#include "backends/cuda/staging.h"
#include "backends/cuda/step.h"
#include "backends/cuda/token_attention.h"
#include "core/check.h"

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
    const Owned<cudaGraph_t> graph = capture(queue);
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
  template <class Queue>
  Owned<cudaGraph_t> capture(Queue queue) {
    const std::scoped_lock capturing(capture_mutex());
    check_cuda(cudaStreamBeginCapture(gpu_.stream(), cudaStreamCaptureModeThreadLocal),
               "recording a graph");
    try {
      queue();
    } catch (...) {
      end_capture();
      throw;
    }
    return end_capture();
  }

  Owned<cudaGraph_t> end_capture() {
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(gpu_.stream(), &graph);
    return {graph, cudaGraphDestroy};
  }

  const Gpu& gpu_;
  Owned<cudaGraphExec_t> executable_{nullptr, cudaGraphExecDestroy};
};

struct Choice {
  DeviceInfo info;
  int index;
  Variant variant;
};

struct NamedVariant {
  const char* name;
  const char* description;
  Variant variant;
};

constexpr NamedVariant kVariants[] = {
    {"portable", "within the limits of an RTX card", {.portable = true}},
    {"portable:int8",
     "within those, and with prompts in int8 for more formats",
     {true, Int8Use::WhereFaster}},
    {"bf16", "with no prompts in int8", {.int8 = Int8Use::Never}},
    {"int8", "with prompts in int8 for more formats", {.int8 = Int8Use::WhereFaster}}};

/// Each GPU, and then their variants.
std::vector<Choice> choices() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    return {{{"cuda", driver == 0 ? "no NVIDIA driver found" : cudaGetErrorString(status), false}}};
  }
  std::vector<Choice> all;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp device{};
    check_cuda(cudaGetDeviceProperties(&device, index), "querying the device");
    const bool supported = device.major >= 8;
    const DeviceInfo info = {
        fmt::format("cuda:{}", index),
        fmt::format("{}, sm_{}{}, {} GiB{}", device.name, device.major, device.minor,
                    device.totalGlobalMem >> 30, supported ? "" : ": needs sm_80 or newer"),
        supported};
    all.insert(all.begin() + index, {info, index});
    for (const auto& [name, description, variant] : kVariants) {
      if (!supported || (variant.portable && device.major != 9)) continue;
      all.push_back({{fmt::format("{}:{}", info.name, name),
                      fmt::format("{}, {}", info.description, description), true},
                     index,
                     variant});
    }
  }
  return all;
}

void encode_any(Launcher& launcher, const Op& op) {
  fetch_weights(launcher, op);
  std::visit([&](const auto& each) { encode(launcher, each); }, op);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Choice& choice, const DeviceOptions& options)
      : info_(choice.info), gpu_(choice.index, choice.variant), threads_(options.threads) {}

  DeviceInfo info() const override { return info_; }

  std::optional<uint64_t> free_memory() const override {
    const DeviceScope scope(gpu_.index());
    return free_device_memory();
  }
  std::shared_ptr<void> allocate(size_t bytes) override { return gpu_.allocate(bytes); }
  std::shared_ptr<void> reserve(size_t bytes) override { return reservations_.reserve(bytes); }
  void commit(std::span<const Tensor> views) override {
    for (const Tensor& view : views) reservations_.commit(view);
  }
  void upload(const Tensor& to, std::span<const std::byte> from, void* stream) override {
    if (stream == nullptr && Staging::suits(from.size())) return staging_.upload(to.row(0), from);
    gpu_.upload(to.row(0), from, stream);
  }
  void download(const Tensor& from, std::span<std::byte> to) override {
    gpu_.download(from.row(0), to);
  }
  QueuedDownload queue_download(const Tensor& from, size_t bytes) override {
    return staging_.queue_download(from.row(0), bytes);
  }
  bool queues_downloads() const override { return true; }
  void copy(const Tensor& to, const Tensor& from, size_t bytes, void* stream) override {
    gpu_.copy(to.row(0), from.row(0), bytes, stream);
  }
  void synchronize() override { gpu_.synchronize(); }

  std::unique_ptr<const Weights> load(const RowSource& source) override {
    return std::make_unique<TiledWeights>(gpu_, source, threads_);
  }
  RowReader read(const Weights& weights) override {
    return static_cast<const TiledWeights&>(weights).read(gpu_);
  }
  std::unique_ptr<const Weights> adopt(const WeightsShape& shape, const Tensor& memory) override {
    return std::make_unique<TiledWeights>(gpu_, shape, memory.row(0));
  }

  std::unique_ptr<const Weights> stream(const HostWeights& weights, std::byte* room) override {
    return fetcher_.stream(weights, room);
  }

  bool fuses_step(const Attention& op) const override {
    return is_fusable_step(op) || suits_step(gpu_, op);
  }
  bool fuses_route(const Experts& op) const override { return is_fusable_route(op); }
  bool fuses_rope() const override { return true; }

  size_t workspace_bytes(const Op& op) const override {
    return dry_run(op, Launcher::DryRun::Measures).workspace_bytes();
  }
  std::string describe(const Op& op) const override {
    return dry_run(op, Launcher::DryRun::Describes).description();
  }

  void run(std::span<const Op> ops, const Launch& launch) override {
    const DeviceScope scope(gpu_.index());
    cudaStream_t stream = gpu_.stream(launch.stream);
    const Op* previous = nullptr;
    for (const Op& op : ops) {
      Launcher launcher(gpu_, stream, launch.workspace.row(0), std::exchange(previous, &op),
                        ops.subspan(&op - ops.data() + 1));
      encode_any(launcher, op);
    }
  }

  std::unique_ptr<Replay> prepare(std::span<const Op> ops, const Tensor& workspace) override {
    return std::make_unique<GraphReplay>(gpu_, [&] { run(ops, {.workspace = workspace}); });
  }

  int64_t batch_bucket(int64_t rows) const override {
    // As finely as the products' time grows, since each bucket costs a recording.
    if (rows > 16) return round_up(rows, rows > 160 ? 32 : 16);
    return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  }

 private:
  Launcher dry_run(const Op& op, Launcher::DryRun purpose) const {
    Launcher launcher(gpu_, purpose);
    encode_any(launcher, op);
    return launcher;
  }

  DeviceInfo info_;
  Gpu gpu_;
  Reservations reservations_{gpu_};
  Staging staging_{gpu_};
  Fetcher fetcher_{gpu_};
  int threads_;
};

std::vector<DeviceInfo> list() {
  std::vector<DeviceInfo> devices;
  for (const Choice& choice : choices()) devices.push_back(choice.info);
  return devices;
}

std::shared_ptr<Backend> open(std::string_view variant, const DeviceOptions& options) {
  const std::vector<Choice> all = choices();
  auto chosen = std::ranges::find_if(all, [&](const Choice& choice) {
    const DeviceInfo& info = choice.info;
    return variant.empty() ? info.available : info.name == fmt::format("cuda:{}", variant);
  });
  if (chosen == all.end()) {
    check(!all.front().info.available, "there is no device cuda:{}; the last is {}", variant,
          std::ranges::max(all, {}, &Choice::index).info.name);
    chosen = all.begin();
  }
  check(chosen->info.available, "cannot use {}: {}", chosen->info.name, chosen->info.description);
  return std::make_shared<CudaBackend>(*chosen, options);
}

}  // namespace
}  // namespace packdot::cuda

const packdot::BackendFactory packdot::kCudaBackend = {"cuda", cuda::list, cuda::open};
