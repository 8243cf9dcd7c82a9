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

Relay::Relay(const Device& device) {
  for (const Device& member : device.members()) members_.push_back({member});
}

void Relay::check_ops(std::span<const Leg> legs) {
  for (const Leg& leg : legs) {
    Member& member = members_[leg.member];
    for (const Op& op : member.own_ops(leg)) member.device.describe(op);
  }
}

void Relay::reserve(std::span<const Leg> legs, const std::function<void()>& forget) {
  for (const Leg& leg : legs) {
    Member& member = members_[leg.member];
    int64_t needed = 1;
    for (const Op& op : member.own_ops(leg))
      needed = std::max<int64_t>(needed, member.device.workspace_bytes(op));
    if (needed <= member.workspace.tensor().cols) continue;
    members_.front().device.synchronize();
    forget();
    member.workspace = {};
    member.workspace = member.device.allocate(DType::U8, 1, needed);
  }
}

Program Relay::record(std::span<const Leg> legs) {
  std::vector<Legs::Recorded> recorded;
  for (const auto& [index, handovers, ops] : legs) {
    auto& [device, offload, workspace] = members_[index];
    recorded.push_back({device, handovers,
                        offload ? offload->record(ops, workspace) : device.record(ops, workspace)});
  }
  if (recorded.size() == 1) return recorded.front().program;
  return Program(std::make_shared<Legs>(std::move(recorded)));
}

}  // namespace packdot
