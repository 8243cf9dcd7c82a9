#include "runtime/relay.h"

#include <algorithm>

#include "ops/backend.h"

namespace packdot {

/// Tensors go by way of the host, since GeForce cards cannot reach each other's memory.
class Relay::Legs final : public Replay {
 public:
  struct Recorded {
    Device device;
    std::vector<Leg::Handover> handovers;
    Program program;
  };

  explicit Legs(std::vector<Recorded> legs) : legs_(std::move(legs)) {}

  void run() override {
    const Device* before = &legs_.front().device;
    for (const auto& [device, handovers, program] : legs_) {
      for (const auto& [from, to] : handovers) {
        const QueuedDownload bytes = before->queue_download(from);
        device.upload(to, bytes());
      }
      program.run();
      before = &device;
    }
  }

 private:
  std::vector<Recorded> legs_;
};

void Relay::Member::for_each_op(const Leg& leg, const std::function<void(const Op&)>& visit) {
  if (offload) {
    for (const Op& op : offload->device_ops(leg.ops)) visit(op);
  } else {
    for (const Op& op : leg.ops) visit(op);
  }
}

Relay::Relay(const Device& device) {
  for (const Device& member : device.members()) members_.push_back({member});
}

void Relay::check_ops(std::span<const Leg> legs) {
  for (const Leg& leg : legs) {
    Member& member = members_[leg.member];
    member.for_each_op(leg, [&](const Op& op) { member.device.describe(op); });
  }
}

void Relay::reserve(std::span<const Leg> legs, const std::function<void()>& forget) {
  for (const Leg& leg : legs) {
    Member& member = members_[leg.member];
    int64_t needed = 1;
    member.for_each_op(leg, [&](const Op& op) {
      needed = std::max<int64_t>(needed, member.device.workspace_bytes(op));
    });
    if (needed <= member.workspace.tensor().cols) continue;
    members_.front().device.synchronize();
    forget();
    member.workspace = {};
    member.workspace = member.device.allocate(DType::U8, 1, needed);
  }
}

Program Relay::record(std::vector<Leg> legs) {
  std::vector<Legs::Recorded> recorded;
  for (auto& [index, handovers, ops] : legs) {
    auto& [device, offload, workspace] = members_[index];
    recorded.push_back(
        {device, handovers,
         offload ? offload->record(ops, workspace) : device.record(std::move(ops), workspace)});
  }
  if (recorded.size() == 1) return recorded.front().program;
  return Program(std::make_shared<Legs>(std::move(recorded)));
}

}  // namespace packdot
