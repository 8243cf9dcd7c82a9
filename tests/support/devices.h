#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>

#include "packdot/device.h"

namespace packdot {

inline void PrintTo(const DeviceInfo& info, std::ostream* out) { *out << info.name; }

/// "cuda:0" becomes "cuda_0", so that --gtest_filter='*cuda*' picks a device.
inline std::string test_name(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

/// The first device whose name starts so, available or not. None if the build lacks its back end.
inline std::optional<DeviceInfo> first_device(std::string_view kind) {
  for (const DeviceInfo& info : list_devices()) {
    if (info.name.starts_with(kind)) return info;
  }
  return std::nullopt;
}

/// A test that runs on one device, or skips with the reason why it cannot.
class DeviceTest : public testing::Test {
 protected:
  void open(const DeviceInfo& info) {
    if (!info.available) GTEST_SKIP() << info.name << ": " << info.description;
    device_ = Device::open(info.name);
  }
  const Device& device() const { return *device_; }

 private:
  std::optional<Device> device_;
};

class OnEveryDevice : public DeviceTest, public testing::WithParamInterface<DeviceInfo> {
 protected:
  void SetUp() override { open(GetParam()); }
};

inline std::string device_name(const testing::TestParamInfo<DeviceInfo>& each) {
  return test_name(each.param.name);
}

/// Declares a suite whose TEST_Ps run on every device of list_devices().
#define PACKDOT_DEVICE_SUITE(Suite)      \
  class Suite : public OnEveryDevice {}; \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(list_devices()), device_name)

}  // namespace packdot
