#pragma once

#include <stdexcept>

namespace packdot {

/// Every refusal and failure. The message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace packdot
