#pragma once

#include <cstdint>
#include <span>

#include "packdot/format.h"

namespace packdot {

struct ColumnRun {
  int64_t first;
  int64_t count;
};

/// slice_cols for several runs, which it puts side by side.
PackedMatrix gather_cols(const PackedMatrix& matrix, std::span<const ColumnRun> runs,
                         int threads = 0);

}  // namespace packdot
