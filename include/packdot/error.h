#pragma once

#include <stdexcept>

#include "packdot/export.h"

namespace packdot {

/// Every refusal and failure. The message is one line that names the cause.
class PACKDOT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The host or a device has too little memory left.
class PACKDOT_API OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace packdot
