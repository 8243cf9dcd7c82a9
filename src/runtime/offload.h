#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "packdot/device.h"

namespace packdot {

/// Records programs for a device of whose matrices some lie on the host. All tensors are the
/// device's. A Linear, an Experts or an Embed with such a matrix runs on the host, on copies of its
/// tensors, so a program becomes stages on which the two take turns. For many tokens, the device
/// streams the matrix instead.
class Offload {
 public:
  /// `host` is of DeviceKind::Host. Without a `room` on the device, nothing is streamed.
  Offload(Device device, Device host, Buffer room = {})
      : device_(std::move(device)), host_(std::move(host)), room_(std::move(room)) {}

  /// What the device runs of `ops`, in order.
  std::vector<Op> device_ops(std::span<const Op> ops);
  /// The workspace serves those. Norms, biases and signs are copied once, and must not change or
  /// be freed while this lives.
  Program record(std::span<const Op> ops, const Tensor& workspace);

 private:
  class Stages;
  struct Stage;

  bool on_host(const Op& op) const;
  /// With each Route of the host's experts apart, since its weights are a tensor, and with matrices
  /// streamed where that pays.
  std::vector<Op> assigned(std::span<const Op> ops);
  /// Replaces all of an op's matrices, or none.
  void stream(std::initializer_list<Matrix*> matrices);
  Stage host_stage(std::vector<Op> ops);
  Tensor constant_copy(const Tensor& tensor);

  Device device_;
  Device host_;
  Buffer room_;
  /// For each of the host's that has been asked for; absent if it cannot be streamed.
  std::map<const MatrixData*, Matrix> streamed_;
  // Programs run one at a time, and share these. They keep an older, smaller one that they use.
  Buffer workspace_;
  /// For each buffer of the device, as much as stages use, so that tensors overlap alike in both.
  std::map<void*, Buffer> mirrors_;
  /// By memory, offset and extent.
  std::map<std::tuple<void*, int64_t, int64_t>, Buffer> constants_;
};

}  // namespace packdot
