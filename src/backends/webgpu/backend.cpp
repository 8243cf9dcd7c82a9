#include "backends/webgpu/backend.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <utility>

#include "backends/webgpu/plan.h"
#include "backends/webgpu/repack.h"
#include "core/check.h"
#include "core/math.h"

namespace packdot {
namespace webgpu {
namespace {

constexpr const char* kInherited =
    "this process forked from one that had used it; start it with spawn";
constexpr const char* kNoAdapter = "no GPU with a Vulkan, Metal or Direct3D 12 driver was found";

class PlanReplay final : public Replay {
 public:
  PlanReplay(Gpu& gpu, const std::vector<Dispatch>& dispatches)
      : gpu_(gpu), plan_(gpu, dispatches, arguments_) {}

  /// wgpu frees the command pool of commands only once they have run. With all arguments zero, no
  /// workgroup does anything.
  ~PlanReplay() override {
    if (next_.empty()) return;
    try {
      gpu_.write(arguments_.buffer.get(), 0, std::vector<std::byte>(arguments_.bytes));
      gpu_.submit(next_);
    } catch (const std::exception&) {
      // The next call on a device that has failed reports why.
    }
  }

  void run() override {
    gpu_.submit(next_.empty() ? plan_.commands() : std::exchange(next_, {}));
    // What has run twice will likely run again. The GPU is busy now, so this costs a step nothing.
    if (std::exchange(has_run_, true)) next_ = plan_.commands();
  }

 private:
  Gpu& gpu_;
  ArgumentBuffer arguments_;
  Plan plan_;
  std::vector<Commands> next_;
  bool has_run_ = false;
};

class WebGpuBackend final : public Backend {
 public:
  WebGpuBackend(DeviceInfo info, std::shared_ptr<Gpu> gpu, int threads)
      : info_(std::move(info)), gpu_(std::move(gpu)), threads_(threads) {}

  DeviceInfo info() const override { return info_; }
  DeviceKind kind() const override {
    return gpu_->limits().software ? DeviceKind::EmulatedGpu : DeviceKind::Gpu;
  }
  bool uses_handles() const override { return true; }

  std::shared_ptr<void> allocate(size_t bytes) override {
    return gpu_->allocate(static_cast<int64_t>(bytes));
  }

  void upload(const Tensor& to, std::span<const std::byte> from, void* /*stream*/) override {
    const int64_t bytes = std::ssize(from);
    const std::shared_ptr<Memory> memory = gpu_->memory_of(to, bytes);
    // The queue writes only whole words, so a kernel writes the bytes before and after them.
    const int64_t head = std::min(round_up(to.offset, 4) - to.offset, bytes);
    const int64_t tail = head + (bytes - head) / 4 * 4;
    gpu_->write(memory->buffer.get(), to.offset + head, from.subspan(head, tail - head));
    for (const auto& [first, end] : {std::pair<int64_t, int64_t>(0, head), {tail, bytes}}) {
      if (first == end) continue;
      std::array<std::byte, 4> word = {};
      std::ranges::copy(from.subspan(first, end - first), word.begin());
      const Tensor staged = scratch_.take(*gpu_, Scratch::kFirst, DType::I32, 1, 1);
      upload(staged, word, nullptr);
      copy({.memory = to.memory, .offset = to.offset + first}, staged, end - first, nullptr);
    }
  }

  void download(const Tensor& from, std::span<std::byte> to) override {
    gpu_->read(gpu_->memory_of(from, std::ssize(to))->buffer.get(), from.offset, to);
  }

  void copy(const Tensor& to, const Tensor& from, size_t bytes, void* /*stream*/) override {
    Recorder recorder(*gpu_, scratch_);
    recorder.copy(to, from, static_cast<int64_t>(bytes));
    submit(std::move(recorder).finish());
  }

  void synchronize() override { gpu_->wait(); }

  std::unique_ptr<const Weights> load(const RowSource& source) override {
    return webgpu::load(*gpu_, source, threads_);
  }

  RowReader read(const Weights& weights) override { return webgpu::read(*gpu_, weights); }

  bool fuses_step(const Attention& /*op*/) const override { return true; }
  bool fuses_rope() const override { return true; }

  size_t workspace_bytes(const Op& /*op*/) const override { return 0; }

  std::string describe(const Op& op) const override {
    std::vector<std::string_view> names;
    std::string text;
    for (const Dispatch& dispatch : dispatches_for({&op, 1})) {
      if (std::ranges::count(names, dispatch.kernel.name()) > 0) continue;
      text += names.empty() ? "" : " + ";
      text += names.emplace_back(dispatch.kernel.name());
    }
    return text;
  }

  void run(std::span<const Op> ops, const Launch& /*launch*/) override {
    submit(dispatches_for(ops));
  }

  std::unique_ptr<Replay> prepare(std::span<const Op> ops, const Tensor& /*workspace*/) override {
    return std::make_unique<PlanReplay>(*gpu_, dispatches_for(ops));
  }

  /// Binding a model's dispatches takes longer than running a few rows too many.
  int64_t batch_bucket(int64_t rows) const override {
    constexpr int64_t kStep = 32;
    return rows < kStep ? team_for(rows, kStep) : round_up(rows, kStep);
  }

 private:
  std::vector<Dispatch> dispatches_for(std::span<const Op> ops) const {
    Recorder recorder(*gpu_, scratch_);
    for (const Op& op : ops) {
      std::visit(
          [&](const auto& each) {
            if constexpr (requires { encode(recorder, each); }) {
              encode(recorder, each);
            } else {
              fail("{}: WebGPU has no kernel for it", name_of(op));
            }
          },
          op);
    }
    return std::move(recorder).finish();
  }

  void submit(const std::vector<Dispatch>& dispatches) {
    gpu_->submit(Plan(*gpu_, dispatches, arguments_).commands());
  }

  DeviceInfo info_;
  std::shared_ptr<Gpu> gpu_;
  int threads_;
  mutable Scratch scratch_;
  ArgumentBuffer arguments_;
};

/// A child of fork has the parent's adapters, but not their drivers' threads.
bool adapters_are_inherited() {
  static const int forks = fork_count();
  return forks != fork_count();
}

std::vector<DeviceInfo> list() {
  if (adapters_are_inherited()) return {{"webgpu", kInherited, false}};
  std::vector<DeviceInfo> devices;
  for (std::string& description : list_adapters()) {
    devices.push_back({fmt::format("webgpu:{}", devices.size()), std::move(description)});
  }
  if (devices.empty()) devices.push_back({"webgpu", kNoAdapter, false});
  return devices;
}

/// What a variant such as "1:baseline:bind=64" asks for.
struct Request {
  explicit Request(std::string_view variant) {
    for (std::string_view rest = variant; !rest.empty();) {
      const std::string_view part = rest.substr(0, rest.find(':'));
      rest.remove_prefix(std::min(rest.size(), part.size() + 1));
      const auto number = [&](std::string_view text, int least) {
        int value = -1;
        const char* const end = text.data() + text.size();
        check(std::from_chars(text.data(), end, value).ptr == end && value >= least,
              "unknown device 'webgpu:{}': the form is "
              "webgpu[:INDEX][:baseline][:bind=KIB][:submit=MFLOP], with "
              "at least 4 KiB and 1 MFLOP",
              variant);
        return value;
      };
      if (part == "baseline") {
        baseline = true;
      } else if (part.starts_with("bind=")) {
        binding_kib = number(part.substr(5), 4);
      } else if (part.starts_with("submit=")) {
        submission_mflop = number(part.substr(7), 1);
      } else {
        index = number(part, 0);
      }
    }
  }

  std::string name() const {
    return fmt::format("webgpu:{}{}{}{}", index, baseline ? ":baseline" : "",
                       binding_kib > 0 ? fmt::format(":bind={}", binding_kib) : "",
                       submission_mflop > 0 ? fmt::format(":submit={}", submission_mflop) : "");
  }

  Limits applied_to(Limits limits) const {
    if (binding_kib > 0) limits.binding_bytes = std::min(limits.binding_bytes, 1024 * binding_kib);
    if (submission_mflop > 0) limits.submission_flops = 1e6 * submission_mflop;
    return limits;
  }

  int index = 0;
  bool baseline = false;
  int64_t binding_kib = 0;
  int submission_mflop = 0;
};

/// Tries the device's own conversion on the least f16, the greatest subnormal, and their opposites.
void probe_f16_subnormals(const std::shared_ptr<Gpu>& gpu) {
  constexpr std::array<uint16_t, 4> kHalves = {0x0001, 0x03FF, 0x8001, 0x83FF};
  constexpr std::array<float, 4> kValues = {0x1p-24F, 0x3FFp-24F, -0x1p-24F, -0x3FFp-24F};
  WebGpuBackend backend({}, gpu, 1);
  const std::shared_ptr<void> halves = backend.allocate(sizeof(kHalves));
  const std::shared_ptr<void> values = backend.allocate(sizeof(kValues));
  const WeightedSum widen = {{halves.get(), DType::F16, 1, 4}, {values.get(), DType::F32, 1, 4}};
  gpu->set_keeps_f16_subnormals(true);
  backend.upload(widen.x, std::as_bytes(std::span(kHalves)), nullptr);
  backend.run(std::array{Op(widen)}, {});
  std::array<float, 4> found = {};
  backend.download(widen.y, std::as_writable_bytes(std::span(found)));
  gpu->set_keeps_f16_subnormals(found == kValues);
}

std::shared_ptr<Backend> open(std::string_view variant, const DeviceOptions& options) {
  const Request request(variant);
  check(!adapters_are_inherited(), "cannot use webgpu: {}", kInherited);
  const std::vector<std::string> adapters = list_adapters();
  check(!adapters.empty(), "cannot use webgpu: {}", kNoAdapter);
  check(request.index < std::ssize(adapters), "there is no device webgpu:{}; the last is webgpu:{}",
        request.index, adapters.size() - 1);

  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<Gpu>> opened;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Gpu> gpu = opened[request.name()].lock();
  if (gpu == nullptr || !gpu->alive()) {
    std::unique_ptr<Platform> platform = open_adapter(request.index, request.baseline);
    const Limits limits = request.applied_to(platform->limits());
    gpu = std::make_shared<Gpu>(std::move(platform), limits);
    if (!request.baseline) probe_f16_subnormals(gpu);
    opened[request.name()] = gpu;
  }
  return std::make_shared<WebGpuBackend>(DeviceInfo{request.name(), adapters[request.index]},
                                         std::move(gpu), options.threads);
}

}  // namespace
}  // namespace webgpu

const BackendFactory kWebGpuBackend = {"webgpu", webgpu::list, webgpu::open};

bool webgpu_beats_cpu() {
  return !webgpu::adapters_are_inherited() && webgpu::first_adapter_beats_cpu();
}

}  // namespace packdot
