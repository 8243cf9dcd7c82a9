#pragma once

#include <cstdlib>
#include <string>

#include "support/devices.h"

namespace packdot {

/// Runs on the first WebGPU device, in the variant that a test asks for.
class WebGpuTest : public DeviceTest {
 protected:
  void SetUp() override {
    const DeviceInfo first = first_device("webgpu").value();
    const char* const required = std::getenv("PACKDOT_REQUIRE_ALL");
    ASSERT_TRUE(first.available || required == nullptr || std::string(required) != "1")
        << first.description;
    open(first);
  }

  Device variant(const std::string& options) const {
    return Device::open(device().info().name + ":" + options);
  }
};

}  // namespace packdot
