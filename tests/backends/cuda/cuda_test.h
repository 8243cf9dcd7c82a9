#pragma once

#include "support/devices.h"

namespace packdot {

/// A test on the first CUDA device, which skips where there is none.
class OnCuda : public DeviceTest {
 protected:
  void SetUp() override {
    for (const DeviceInfo& info : list_devices()) {
      if (info.name.starts_with("cuda")) return open(info);
    }
    FAIL() << "a build with CUDA lists it, with or without a GPU";
  }
};

}  // namespace packdot
