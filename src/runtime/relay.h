#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "packdot/device.h"
#include "runtime/offload.h"

namespace packdot {

/// The part of a program that one of Device::members runs before the next takes over.
struct Leg {
  struct Handover {
    Tensor from;  ///< on the member of the leg before; both are contiguous
    Tensor to;
  };

  size_t member = 0;
  std::vector<Handover> handovers;
  std::vector<Op> ops;
};

/// Records programs of several legs. Each member has one workspace for all of them.
class Relay {
 public:
  explicit Relay(const Device& device);

  /// Lets a member's ops have matrices that lie on the host.
  void offload(size_t member, Offload offload) { members_[member].offload = std::move(offload); }

  /// Refuses an op that its device lacks.
  void check_ops(std::span<const Leg> legs);
  /// Makes the workspaces large enough. Before one grows, `forget` has to drop every program.
  void reserve(std::span<const Leg> legs, const std::function<void()>& forget);
  /// For legs that have been reserved.
  Program record(std::vector<Leg> legs);

 private:
  class Legs;
  struct Member {
    Device device;
    std::optional<Offload> offload;
    Buffer workspace;

    /// Those of the leg that the device itself runs.
    void for_each_op(const Leg& leg, const std::function<void(const Op&)>& visit);
  };

  std::vector<Member> members_;
};

}  // namespace packdot
