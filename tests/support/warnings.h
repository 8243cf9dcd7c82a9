#pragma once

#include <string>

#include "packdot/warning.h"

namespace packdot {

/// The warnings that `call` gives, a line each.
template <class Call>
std::string warnings_of(Call call) {
  std::string lines;
  const WarningScope scope([&](std::string_view message) { lines.append(message).append("\n"); });
  call();
  return lines;
}

}  // namespace packdot
