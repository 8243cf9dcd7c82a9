// Orders of a tensor's rows, as the runs to take from it one after another.
#pragma once

#include <cstdint>
#include <vector>

#include "packdot/model_spec.h"

namespace packdot {

struct RowRun {
  int64_t first;
  int64_t count;
};

using RowRuns = std::vector<RowRun>;

/// For `groups` of rows from `first` on, which each have parts of these sizes: the first part of
/// every group, then the second, and so on.
inline RowRuns parts_together(int64_t first, int64_t groups, const std::vector<int64_t>& sizes) {
  int64_t group_size = 0;
  for (const int64_t size : sizes) group_size += size;
  RowRuns runs;
  for (const int64_t size : sizes) {
    for (int64_t group = 0; group < groups; ++group)
      runs.push_back({first + group * group_size, size});
    first += size;
  }
  return runs;
}

/// From Fusion::ByKeyHead: q, k, v and z.
inline RowRuns ungrouped_inputs(const DeltaNetSpec& spec) {
  const int64_t values = spec.value_width() / spec.key_heads;
  return parts_together(0, spec.key_heads, {spec.head_size, spec.head_size, values, values});
}

/// Keeps `kept` rows, and brings the value heads after them, of `size` rows each, from the other
/// order into `order`.
inline RowRuns heads_in(HeadOrder order, const DeltaNetSpec& spec, int64_t size, int64_t kept = 0) {
  const int groups = order == HeadOrder::Tiled ? spec.key_heads : spec.heads / spec.key_heads;
  RowRuns runs = parts_together(kept, groups, std::vector(spec.heads / groups, size));
  if (kept > 0) runs.insert(runs.begin(), {0, kept});
  return runs;
}

/// The rows of `values` have `width` elements.
template <class T>
std::vector<T> reordered(const std::vector<T>& values, const RowRuns& runs, int64_t width = 1) {
  std::vector<T> result;
  for (const auto& [first, count] : runs) {
    const auto start = values.begin() + first * width;
    result.insert(result.end(), start, start + count * width);
  }
  return result;
}

/// A convolution's weights, from a row for each channel to one for each of its taps.
inline std::vector<float> by_tap(const std::vector<float>& weights, int taps) {
  return reordered(weights,
                   parts_together(0, std::ssize(weights) / taps, std::vector<int64_t>(taps, 1)));
}

}  // namespace packdot
