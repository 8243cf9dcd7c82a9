#pragma once

#include "support/devices.h"

namespace packdot {

/// A test on the first CUDA device, which skips where there is none.
class OnCuda : public DeviceTest {
 protected:
  void SetUp() override {
    const std::optional<DeviceInfo> gpu = first_device("cuda");
    ASSERT_TRUE(gpu) << "a build with CUDA lists it, with or without a GPU";
    open(*gpu);
  }
};

}  // namespace packdot
