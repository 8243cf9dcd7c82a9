// The ops that `packdot check` holds to the reference, in the shapes for which back ends have
// kernels of their own.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "packdot/device.h"

namespace packdot::cli {

struct CheckCase {
  std::string name;
  /// For each result, as a share of its size plus that of a typical one. A wrong kernel is off by
  /// about 1.
  double bound;
  /// Makes the same operands on every device.
  std::function<std::vector<float>(const Device&)> run;
};

std::vector<CheckCase> check_cases();

}  // namespace packdot::cli
