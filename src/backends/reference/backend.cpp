#include "backends/reference/backend.h"

#include "backends/reference/kernels.h"
#include "core/check.h"
#include "ops/op.h"

namespace packdot {
namespace reference {
namespace {

DeviceInfo device_info() { return {"reference", "scalar code in double precision, for checking"}; }

class ReferenceBackend final : public HostBackend {
 public:
  explicit ReferenceBackend(int threads) : threads_(threads) {}

  DeviceInfo info() const override { return device_info(); }

  std::unique_ptr<const Weights> load(const RowSource& source) override {
    return reference::load(source);
  }

  RowReader read(const Weights& weights) override { return reference::read(weights); }

  size_t workspace_bytes(const Op& /*op*/) const override { return 0; }

  std::string describe(const Op& op) const override {
    return fmt::format("reference {}", name_of(op));
  }

  void run(std::span<const Op> ops, const Launch& /*launch*/) override {
    for (const Op& op : ops) {
      std::visit([&](const auto& each) { reference::run(each, threads_); }, op);
    }
  }

 private:
  int threads_;
};

std::vector<DeviceInfo> list() { return {device_info()}; }

std::shared_ptr<Backend> open(std::string_view variant, const DeviceOptions& options) {
  check(variant.empty(), "unknown device 'reference:{}'", variant);
  return std::make_shared<ReferenceBackend>(options.threads);
}

}  // namespace
}  // namespace reference

const BackendFactory kReferenceBackend = {"reference", reference::list, reference::open};

}  // namespace packdot
