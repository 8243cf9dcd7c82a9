#pragma once

#include <cstdlib>

#include "ops/linear_case.h"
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

  bool is_hopper() const { return device().info().description.find("sm_90") != std::string::npos; }
  /// The name with which it runs the kernels for any GPU.
  std::string portable() const { return is_hopper() ? "cuda:0:portable" : "cuda:0"; }
};

class OnCudaHopper : public OnCuda {
 protected:
  void SetUp() override {
    OnCuda::SetUp();
    if (!IsSkipped() && !is_hopper()) GTEST_SKIP() << "needs sm_90";
  }
};

inline Device open_with_shape(const std::string& shape, const std::string& name = "cuda") {
  struct Restore {
    ~Restore() { unsetenv("PACKDOT_CUDA_SHAPE"); }
  } restore;
  setenv("PACKDOT_CUDA_SHAPE", shape.c_str(), 1);
  return Device::open(name);
}

/// The kernels for the case's operands, without its extras.
inline std::string describe(const Device& device, const LinearCase& test) {
  const Matrix weights = device.load(test.parts);
  const Buffer x = device.allocate(test.x.type, test.x.rows, test.x.cols);
  const Buffer y = device.allocate(test.output, test.x.rows, weights.rows());
  return device.describe(
      Linear{.x = x, .weights = weights, .y = y, .activations = test.activations});
}

}  // namespace packdot
