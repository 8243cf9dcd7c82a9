#include "runtime/program_builder.h"

#include <algorithm>

namespace packdot {

Tensor ProgramBuilder::temporary(int64_t rows, int64_t cols, DType type, int64_t most_rows) {
  if (most_rows == 0) most_rows = most_rows_;
  const size_t member = legs_.back().member;
  const auto suits = [&](size_t i) {
    const Tensor& own = buffers_[i].buffer.tensor();
    return buffers_[i].member == member && own.rows == most_rows && own.cols == cols &&
           std::ranges::count(taken_, i) == 0;
  };
  size_t index = 0;
  while (index < buffers_.size() && !suits(index)) ++index;
  // Room for the widest type, since the layers of a mixed file ask for several.
  if (index == buffers_.size())
    buffers_.push_back({member, members_[member].allocate(DType::F32, most_rows, cols)});
  taken_.push_back(index);
  return {buffers_[index].buffer.tensor().memory, type, rows, cols};
}

void ProgramBuilder::move_to(size_t member, std::initializer_list<Tensor*> carried) {
  if (member == legs_.back().member) return;
  legs_.push_back({member});
  for (Tensor* tensor : carried) {
    if (!*tensor) continue;
    const Tensor there = temporary(tensor->rows, tensor->cols, tensor->type);
    legs_.back().handovers.push_back({std::exchange(*tensor, there), there});
  }
}

}  // namespace packdot
