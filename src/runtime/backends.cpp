// The one place that names the back ends.
#include "runtime/backends.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <string>

#include "backends/cpu/backend.h"
#include "backends/reference/backend.h"
#include "core/check.h"
#include "core/names.h"

#ifdef PACKDOT_WITH_CUDA
#include "backends/cuda/backend.h"
#endif
#ifdef PACKDOT_WITH_WEBGPU
#include "backends/webgpu/backend.h"
#endif

namespace packdot {
namespace {

/// Stands for a back end that was not built, and says how to get it.
template <const char* kName, const char* kReason>
constexpr BackendFactory kAbsent = {
    kName,
    [] {
      return std::vector<DeviceInfo>{{kName, kReason, false}};
    },
    [](std::string_view, const DeviceOptions&) -> std::shared_ptr<Backend> {
      fail("cannot use {}: {}", kName, kReason);
    }};

#ifndef PACKDOT_WITH_CUDA
constexpr char kCuda[] = "cuda";
constexpr char kNoCuda[] = "this build has no CUDA back end (build with -DPACKDOT_CUDA=ON)";
const BackendFactory kCudaBackend = kAbsent<kCuda, kNoCuda>;
#endif

#ifndef PACKDOT_WITH_WEBGPU
constexpr char kWebGpu[] = "webgpu";
constexpr char kNoWebGpu[] = "this build has no WebGPU back end (build with `make webgpu`)";
const BackendFactory kWebGpuBackend = kAbsent<kWebGpu, kNoWebGpu>;
bool webgpu_beats_cpu() { return false; }
#endif

/// In the order in which "auto" tries them. WebGPU takes no host arrays, so beside a CPU back end
/// it gets only models.
constexpr std::array kFactories = {&kCudaBackend,
#ifndef __EMSCRIPTEN__
                                   &kCpuBackend,
#endif
                                   &kWebGpuBackend, &kReferenceBackend};

/// Hiding every GPU is a usual way to ask for the CPU.
bool are_gpus_chosen_by_user() { return std::getenv("CUDA_VISIBLE_DEVICES") != nullptr; }

/// "auto" is about to take a device that is many times slower.
void warn_of_unusable_gpus() {
  const std::vector<DeviceInfo> gpus = kCudaBackend.list();
  std::error_code unreadable;
  const bool has_driver = std::filesystem::exists("/dev/nvidiactl", unreadable);
  if (gpus.empty() || !has_driver || are_gpus_chosen_by_user() ||
      std::ranges::any_of(gpus, &DeviceInfo::available))
    return;
  warn("using {}: {}",
       prefers_webgpu() ? "WebGPU for models, and not CUDA" : "the CPU, and not the NVIDIA GPU",
       gpus.front().description);
}

}  // namespace

bool prefers_webgpu() { return !are_gpus_chosen_by_user() && webgpu_beats_cpu(); }

std::vector<DeviceInfo> list_devices() {
  std::vector<DeviceInfo> devices;
  for (const BackendFactory* factory : kFactories) {
    for (DeviceInfo& device : factory->list()) devices.push_back(std::move(device));
  }
  return devices;
}

std::shared_ptr<Backend> open_backend(std::string_view name, const DeviceOptions& options) {
  const std::string lower = lower_case(name);
  const size_t colon = lower.find(':');
  const std::string variant = colon == std::string::npos ? "" : lower.substr(colon + 1);

  if (lower == "auto") warn_of_unusable_gpus();
  std::string known = "auto";
  for (const BackendFactory* factory : kFactories) {
    const bool chosen = lower == "auto"
                            ? std::ranges::any_of(factory->list(), &DeviceInfo::available)
                            : lower.substr(0, colon) == factory->name;
    if (chosen) return factory->open(variant, options);
    known += fmt::format(", {}", factory->name);
  }
  fail("unknown device '{}': choose from {}", name, known);
}

}  // namespace packdot
