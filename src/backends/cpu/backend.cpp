#include "backends/cpu/backend.h"

#include <functional>

#include "backends/cpu/layout.h"
#include "backends/cpu/target.h"
#include "backends/cpu/team.h"
#include "core/check.h"
#include "core/interrupt.h"
#include "core/os.h"
#include "core/parallel.h"
#include "ops/op.h"

namespace packdot {
namespace cpu {
namespace {

struct Variant {
  std::string_view name;
  std::string_view instructions;
  bool available;
  const Target* target;

  DeviceInfo info() const {
    return {fmt::format("cpu:{}", name),
            fmt::format("{}{}", available ? "" : "this processor lacks ", instructions), available};
  }
};

#ifdef PACKDOT_ONLY_TARGET

std::vector<Variant> variants() {
  return {
      {PACKDOT_ONLY_NAME, "the only target of this build", true, &PACKDOT_ONLY_TARGET::kTarget}};
}

#else

/// Fastest first.
std::vector<Variant> variants() {
  const Variant anywhere = {"portable", "baseline instructions", true, &portable::kTarget};
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2");
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  return {{"avx512", "AVX-512 with VNNI", has_avx512, &avx512::kTarget},
          {"avx2", "AVX2 with FMA", has_avx2, &avx2::kTarget},
          anywhere};
#elif defined(__aarch64__)
  const os::ArmFeatures has = os::arm_features();
  const Variant dots = {"neon", "NEON with dot products", has.dot_product, &neon::kTarget};
  const Variant matrices = {"i8mm", "NEON with int8 matrix products", has.dot_product && has.i8mm,
                            &i8mm::kTarget};
  if (has.fast_i8mm) return {matrices, dots, anywhere};
  return {dots, matrices, anywhere};
#else
  return {anywhere};
#endif
}

#endif

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const Variant& variant, int threads)
      : variant_(variant), target_(*variant.target), team_(threads) {}

  DeviceInfo info() const override {
    DeviceInfo info = variant_.info();
    info.description += fmt::format(", {} thread{}", team_.size(), team_.size() == 1 ? "" : "s");
    return info;
  }

  std::unique_ptr<const Weights> load(const RowSource& source) override {
    return std::make_unique<TiledWeights>(source, target_.lanes, team_.size());
  }

  RowReader read(const Weights& weights) override {
    return std::bind_front(&TiledWeights::unpack, static_cast<const TiledWeights*>(&weights));
  }

  std::unique_ptr<const Weights> adopt(const WeightsShape& shape, const Tensor& memory) override {
    return std::make_unique<TiledWeights>(shape, target_.lanes, memory.row(0));
  }

  size_t workspace_bytes(const Op& op) const override {
    Workspace measure(team_.size());
    target_.reserve(op, measure);
    return measure.used();
  }

  std::string describe(const Op& op) const override {
    return fmt::format("cpu:{} {}", variant_.name, target_.describe(op));
  }

  void run(std::span<const Op> ops, const Launch& launch) override {
    // An interrupt is noticed between parallel regions. A decode step still takes only one.
    constexpr int64_t kRowsInRegion = 4096;
    while (!ops.empty()) {
      size_t count = 0;
      for (int64_t rows = 0; count < ops.size() && rows < kRowsInRegion; ++count) {
        rows += rows_of(ops[count]);
      }
      poll_interrupt();
      team_.run(ops.first(count), target_.run, launch.workspace.row(0));
      ops = ops.subspan(count);
    }
  }

 private:
  Variant variant_;
  const Target& target_;
  Team team_;
};

std::vector<DeviceInfo> list() {
  std::vector<DeviceInfo> devices;
  for (const Variant& variant : variants()) devices.push_back(variant.info());
  return devices;
}

std::shared_ptr<Backend> open(std::string_view name, const DeviceOptions& options) {
  std::string known = "cpu";
  for (const Variant& variant : variants()) {
    if (name.empty() ? variant.available : name == variant.name) {
      check(variant.available, "cannot use cpu:{}: {}", name, variant.info().description);
      return std::make_shared<CpuBackend>(variant, thread_count(options.threads));
    }
    known += fmt::format(", cpu:{}", variant.name);
  }
  fail("unknown device 'cpu:{}': choose from {}", name, known);
}

}  // namespace
}  // namespace cpu

const BackendFactory kCpuBackend = {"cpu", cpu::list, cpu::open};

}  // namespace packdot
