#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string_view>

#include "packdot/packdot.h"

namespace packdot {

inline testing::AssertionResult succeeds(packdot_status status) {
  if (status == PACKDOT_OK) return testing::AssertionSuccess();
  return testing::AssertionFailure() << status << ": " << packdot_last_error();
}

inline testing::AssertionResult fails(packdot_status status, packdot_status expected,
                                      std::string_view cause) {
  if (status == expected && std::string_view(packdot_last_error()).find(cause) != cause.npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << status << ": " << packdot_last_error();
}

/// Calls `make` with the arguments and then the place for its handle.
template <class Handle, class... Args>
std::shared_ptr<Handle> made(void (*free)(Handle*), auto make, Args... args) {
  Handle* handle = nullptr;
  EXPECT_TRUE(succeeds(make(args..., &handle)));
  return {handle, free};
}

/// Sets the `size` of a struct.
template <class Struct>
Struct sized(Struct value) {
  value.size = sizeof value;
  return value;
}

}  // namespace packdot
