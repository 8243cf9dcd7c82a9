#pragma once

#include <cstdint>
#include <memory>
#include <tuple>

#include "arrays.h"
#include "packdot/device.h"
#include "threads.h"

namespace packdot::python {

/// A device that Python's threads take turns at.
struct SharedDevice {
  SharedDevice(std::string_view name, int threads, uint64_t gpu_memory);

  std::string asked_for;
  DeviceOptions options;
  Device device;
  DeviceInfo info = device.info();
  Place place;
  Turns turns;
};

/// Where an op runs: a device, one of its streams, and None or what makes a workspace of so many
/// bytes for that stream.
using Queue = std::tuple<SharedDevice*, uintptr_t, nb::handle>;

/// The arrays of an op, and its launch.
class Call : public Arrays {
 public:
  explicit Call(const Queue& queue);

  bool on_host() const { return shared_.place.on_host(); }
  void run(const Op& op);

  template <class Measure, class Run>
  void launch(Measure measure, Run run) {
    Launch launch = {stream_};
    const bool allocates = !allocate_.is_none();
    const size_t bytes = unattended(shared_.turns, [&] {
      const size_t needed = allocates ? measure() : 0;
      if (needed == 0) run(launch);
      return needed;
    });
    if (bytes == 0) return;
    launch.workspace = out("the workspace", allocate_(bytes), {{DType::U8}});
    unattended(shared_.turns, [&] { run(launch); });
  }

 private:
  SharedDevice& shared_;
  void* stream_;
  nb::handle allocate_;
};

/// Weights on a device.
struct Resident {
  std::shared_ptr<SharedDevice> device;
  Matrix matrix;
  Arrays adopted;  ///< the memory, if it is not the matrix's own
};

}  // namespace packdot::python
