// Writing index vectors, for back ends that compute in host memory. They share this code, so their
// bytes are equal. The tasks of an op may run in any order, and at the same time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/math.h"
#include "packdot/ops.h"

namespace packdot {

/// Finds scales in either layout. Both keep them in quads: runs of four.
class ScaleGrid {
 public:
  static constexpr int kQuad = 4;

  ScaleGrid(const Tensor& scales, const IndexFormat& format, int64_t rows)
      : scales_(scales), format_(format), tiles_(ceil_div(rows, kBlockTokens)) {}

  int quads() const { return scales_per_vector(format_.elements) / kQuad; }

  std::byte* quad(int64_t row, int64_t head, int index) const {
    if (format_.layout == ScaleLayout::Public) {
      return scales_.row(row) + (head * quads() + index) * kQuad;
    }
    return scales_.row(head * tiles_ + row / kBlockTokens) +
           (index * kBlockTokens + row % 32 * 4 + row / 32 % 4) * kQuad;
  }

  std::byte scale(int64_t row, int64_t head, int group) const {
    return quad(row, head, group / kQuad)[group % kQuad];
  }

 private:
  Tensor scales_;
  IndexFormat format_;
  int64_t tiles_;  ///< for each head
};

int64_t count_tasks(const IndexQuantize& op);
int64_t count_tasks(const IndexAppend& op);
int64_t count_tasks(const ReorderScales& op);

void run_task(const IndexQuantize& op, int64_t task);
void run_task(const IndexAppend& op, int64_t task);
void run_task(const ReorderScales& op, int64_t task);

}  // namespace packdot
