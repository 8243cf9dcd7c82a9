#pragma once

#include <array>

#include "ops/operands.h"
#include "packdot/ops.h"

namespace packdot {

void check_operands(Operands& operands, const AddLora& op);

/// The sizes that the operands of a AddLora imply.
struct LoraShape {
  explicit LoraShape(const AddLora& op);

  int part_of(int64_t column) const {
    int part = 0;
    while (part + 1 < parts && column >= ends[part]) ++part;
    return part;
  }
  int64_t start_of(int part) const { return part == 0 ? 0 : ends[part - 1]; }
  /// The rows that an adapter has in `a`.
  int64_t all_ranks() const { return parts * rank; }
  bool has(int32_t adapter) const { return adapter >= 0 && adapter < adapters; }

  int64_t adapters;
  int64_t rank;
  int parts;
  std::array<int64_t, AddLora::kMostParts> ends{};  ///< of each part's columns
};

}  // namespace packdot
