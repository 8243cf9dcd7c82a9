// The platform of wgpu-native.
#include <wgpu.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "backends/webgpu/owned.h"
#include "backends/webgpu/platform.h"
#include "core/check.h"

namespace packdot::webgpu {
namespace {

using Adapter = Owned<WGPUAdapter, wgpuAdapterRelease>;

std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  return view.length == WGPU_STRLEN ? view.data : std::string(view.data, view.length);
}

WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }

struct Found {
  Adapter adapter;
  std::string description;
  WGPUAdapterType type;
  bool is_apples;
};

std::vector<Found> find_adapters() {
  // OpenGL is left out, since its compute shaders lack much.
  const WGPUInstanceExtras extras = {
      .chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
      .backends = WGPUInstanceBackend_Primary,
      .flags = WGPUInstanceFlag_DiscardHalLabels};
  const WGPUInstanceDescriptor descriptor = {.nextInChain = &extras.chain};
  WGPUInstance instance = wgpuCreateInstance(&descriptor);
  if (instance == nullptr) return {};
  std::vector<WGPUAdapter> adapters(wgpuInstanceEnumerateAdapters(instance, nullptr, nullptr));
  wgpuInstanceEnumerateAdapters(instance, nullptr, adapters.data());

  std::vector<Found> found;
  for (WGPUAdapter adapter : adapters) {
    WGPUAdapterInfo info = {};
    wgpuAdapterGetInfo(adapter, &info);
    const char* const api = info.backendType == WGPUBackendType_Metal   ? "Metal"
                            : info.backendType == WGPUBackendType_D3D12 ? "Direct3D 12"
                                                                        : "Vulkan";
    found.push_back({Adapter(adapter), fmt::format("{}, through {}", text_of(info.device), api),
                     info.adapterType, text_of(info.device).starts_with("Apple M")});
    wgpuAdapterInfoFreeMembers(info);
  }
  // The types are numbered discrete, integrated, software.
  std::ranges::stable_sort(found, {}, &Found::type);
  return found;
}

/// They are never released: some drivers crash if that happens while the process exits.
const std::vector<Found>& adapters() {
  static const auto* const kAll = new std::vector(find_adapters());
  return *kAll;
}

class Native final : public Platform {
 public:
  Native(const Found& found, bool baseline) {
    WGPUAdapter adapter = found.adapter.get();
    const auto subgroups = static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup);
    WGPULimits offered = {};
    if (!baseline) {
      wgpuAdapterGetLimits(adapter, &offered);
      limits_ = {static_cast<int64_t>(std::min<uint64_t>(offered.maxBufferSize, INT64_MAX)),
                 static_cast<int64_t>(offered.maxStorageBufferBindingSize),
                 static_cast<int>(std::min(offered.maxStorageBuffersPerShaderStage, 1U << 16)),
                 static_cast<int>(offered.maxComputeWorkgroupStorageSize),
                 wgpuAdapterHasFeature(adapter, subgroups) != 0};
    }
    limits_.software = found.type == WGPUAdapterType_CPU;
    const WGPUDeviceDescriptor descriptor = {
        .requiredFeatureCount = limits_.subgroups ? 1U : 0U,
        .requiredFeatures = &subgroups,
        .requiredLimits = baseline ? nullptr : &offered,
        .deviceLostCallbackInfo = {.mode = WGPUCallbackMode_AllowSpontaneous,
                                   .callback = on_lost,
                                   .userdata1 = this},
        .uncapturedErrorCallbackInfo = {.callback = on_error, .userdata1 = this}};
    // wgpu answers before it returns.
    wgpuAdapterRequestDevice(
        adapter, &descriptor,
        {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = on_device, .userdata1 = this});
    check_alive();
  }

  WGPUDevice device() const override { return device_.get(); }
  Limits limits() const override { return limits_; }

  WGPUComputePipeline compile(const std::string& source, WGPUPipelineLayout layout) override {
    const WGPUShaderSourceWGSL wgsl = {{.sType = WGPUSType_ShaderSourceWGSL}, view_of(source)};
    const WGPUShaderModuleDescriptor descriptor = {.nextInChain = &wgsl.chain};
    const Owned<WGPUShaderModule, wgpuShaderModuleRelease> module(
        wgpuDeviceCreateShaderModule(device(), &descriptor));
    const WGPUComputePipelineDescriptor pipeline = {
        .layout = layout, .compute = {.module = module.get(), .entryPoint = view_of("main")}};
    return wgpuDeviceCreateComputePipeline(device(), &pipeline);
  }

  WGPUBuffer create_buffer(uint64_t bytes, uint32_t usage) override {
    const WGPUBufferDescriptor descriptor = {.usage = usage, .size = bytes};
    // wgpu reports some failures for want of memory as invalid calls.
    constexpr std::array kFilters = {WGPUErrorFilter_OutOfMemory, WGPUErrorFilter_Validation};
    for (const WGPUErrorFilter filter : kFilters) wgpuDevicePushErrorScope(device(), filter);
    Owned<WGPUBuffer, wgpuBufferRelease> buffer(wgpuDeviceCreateBuffer(device(), &descriptor));
    const auto drop_if_failed = [](WGPUPopErrorScopeStatus, WGPUErrorType type, WGPUStringView,
                                   void* made, void*) {
      if (type != WGPUErrorType_NoError) static_cast<decltype(buffer)*>(made)->reset();
    };
    for (size_t i = 0; i < kFilters.size(); ++i) {
      wgpuDevicePopErrorScope(device(), {.mode = WGPUCallbackMode_AllowSpontaneous,
                                         .callback = drop_if_failed,
                                         .userdata1 = &buffer});
    }
    return buffer.release();
  }

  void read(WGPUBuffer buffer, size_t offset, std::span<std::byte> to) override {
    const size_t size = (offset + to.size() + 3) / 4 * 4;
    const auto mapped = [](WGPUMapAsyncStatus status, WGPUStringView message, void* self, void*) {
      if (status != WGPUMapAsyncStatus_Success) note(self, "could not be read", message);
    };
    wgpuBufferMapAsync(
        buffer, WGPUMapMode_Read, 0, size,
        {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = mapped, .userdata1 = this});
    wait();
    const void* const bytes = wgpuBufferGetConstMappedRange(buffer, 0, size);
    std::memcpy(to.data(), static_cast<const std::byte*>(bytes) + offset, to.size());
    wgpuBufferUnmap(buffer);
  }

  void wait() override {
    check_alive();
    wgpuDevicePoll(device(), 1, nullptr);
    check_alive();
  }

  void check_alive() const override {
    // wgpu tells of a loss only when a call fails, and the calls that matter abort instead.
    if (device_) wgpuCommandEncoderRelease(wgpuDeviceCreateCommandEncoder(device(), nullptr));
    const std::lock_guard lock(mutex_);
    check(fault_.empty(), "the WebGPU device {}", fault_);
  }

 private:
  /// Keeps the first fault, which causes the rest.
  static void note(void* platform, std::string_view what, WGPUStringView message) {
    auto& self = *static_cast<Native*>(platform);
    const std::lock_guard lock(self.mutex_);
    if (self.fault_.empty()) self.fault_ = fmt::format("{}: {}", what, text_of(message));
  }

  static void on_device(WGPURequestDeviceStatus /*status*/, WGPUDevice device,
                        WGPUStringView message, void* self, void* /*unused*/) {
    if (device == nullptr) return note(self, "could not be opened", message);
    static_cast<Native*>(self)->device_.reset(device);
  }

  static void on_lost(const WGPUDevice* /*device*/, WGPUDeviceLostReason /*reason*/,
                      WGPUStringView message, void* self, void* /*unused*/) {
    note(self, "was lost", message);
  }

  static void on_error(const WGPUDevice* /*device*/, WGPUErrorType type, WGPUStringView message,
                       void* self, void* /*unused*/) {
    note(self, type == WGPUErrorType_OutOfMemory ? "ran out of memory" : "refused a call", message);
  }

  mutable std::mutex mutex_;
  std::string fault_;
  Limits limits_;
  Owned<WGPUDevice, wgpuDeviceRelease> device_;
};

}  // namespace

std::vector<std::string> list_adapters() {
  std::vector<std::string> descriptions;
  for (const Found& found : adapters()) descriptions.push_back(found.description);
  return descriptions;
}

bool first_adapter_beats_cpu() {
  const std::vector<Found>& all = adapters();
  return !all.empty() && (all.front().type == WGPUAdapterType_DiscreteGPU || all.front().is_apples);
}

std::unique_ptr<Platform> open_adapter(int index, bool baseline) {
  return std::make_unique<Native>(adapters().at(index), baseline);
}

}  // namespace packdot::webgpu
