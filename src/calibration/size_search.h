// Shares out a file's bytes.
#pragma once

#include <cstdint>
#include <vector>

namespace packdot::calibration {

struct Option {
  uint64_t bytes;  ///< beyond the first option's
  double loss;
};

/// One option of each list, with the least loss in all that fits `budget`. This is the
/// multiple-choice knapsack problem, solved exactly for sizes that are rounded up to a 65,536th of
/// the budget.
std::vector<size_t> cheapest_options(const std::vector<std::vector<Option>>& lists,
                                     uint64_t budget);

}  // namespace packdot::calibration
