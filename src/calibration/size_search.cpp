#include "calibration/size_search.h"

#include <algorithm>
#include <cmath>

namespace packdot::calibration {

std::vector<size_t> cheapest_options(const std::vector<std::vector<Option>>& lists,
                                     uint64_t budget) {
  uint64_t most = 0;
  for (const std::vector<Option>& list : lists)
    most += std::ranges::max(list, {}, &Option::bytes).bytes;
  // Beyond twice the most, rounding up cannot keep any option out.
  budget = std::min(budget, 2 * most);
  const uint64_t unit = budget / 65536 + 1;
  const auto units_of = [&](const Option& option) { return (option.bytes + unit - 1) / unit; };

  // The least loss of the lists so far within each size, and what each list took for it.
  std::vector<double> least(budget / unit + 1);
  std::vector<std::vector<uint8_t>> taken;
  for (const std::vector<Option>& list : lists) {
    std::vector<double> next(least.size(), INFINITY);
    std::vector<uint8_t>& own = taken.emplace_back(least.size());
    for (size_t option = 0; option < list.size(); ++option) {
      const uint64_t needed = units_of(list[option]);
      for (uint64_t room = needed; room < least.size(); ++room) {
        const double loss = least[room - needed] + list[option].loss;
        if (loss < next[room]) next[room] = loss, own[room] = option;
      }
    }
    least = std::move(next);
  }
  std::vector<size_t> chosen(lists.size());
  for (size_t i = lists.size(), room = least.size() - 1; i-- > 0;) {
    chosen[i] = taken[i][room];
    room -= units_of(lists[i][chosen[i]]);
  }
  return chosen;
}

}  // namespace packdot::calibration
