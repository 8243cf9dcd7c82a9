#pragma once

#include "support/devices.h"

namespace packdot {

class OnEveryPageDevice : public OnEveryDevice {
 protected:
  void SetUp() override {
    if (GetParam().name.starts_with("cuda")) GTEST_SKIP() << "CUDA cannot read compressed pages";
    OnEveryDevice::SetUp();
  }
};

}  // namespace packdot
