// RaggedPages from a table with a row for each sequence.
#pragma once

#include "ops/harness.h"

namespace packdot {

inline Array flattened(Array array) {
  array.cols *= array.rows;
  array.rows = 1;
  return array;
}

inline RaggedPages ragged_pages(Stage& stage, const Array& table, const Array& lengths) {
  std::vector<int32_t> key_starts = {0};
  std::vector<int32_t> page_starts = {0};
  for (const double length : lengths.values) {
    key_starts.push_back(key_starts.back() + static_cast<int32_t>(length));
    page_starts.push_back(page_starts.back() + static_cast<int32_t>(table.cols));
  }
  return {stage.in(Array::indices(key_starts)), stage.in(Array::indices(page_starts)),
          stage.in(flattened(table))};
}

}  // namespace packdot
