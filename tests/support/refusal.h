#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "packdot/error.h"

namespace packdot {

/// Holds if `call` throws an Error whose message contains `cause`.
template <class Call>
testing::AssertionResult refuses(Call call, std::string_view cause) {
  try {
    call();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(cause) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the message was: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace packdot
