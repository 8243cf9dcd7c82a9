#include "runtime/program_builder.h"

#include <algorithm>

namespace packdot {

Tensor ProgramBuilder::temporary(int64_t rows, int64_t cols, DType type) {
  const auto suits = [&](size_t i) {
    return buffers_[i].tensor().cols == cols && std::ranges::count(taken_, i) == 0;
  };
  size_t index = 0;
  while (index < buffers_.size() && !suits(index)) ++index;
  // Room for the widest type, since the layers of a mixed file ask for several.
  if (index == buffers_.size()) buffers_.push_back(device_.allocate(DType::F32, most_rows_, cols));
  taken_.push_back(index);
  return {buffers_[index].tensor().memory, type, rows, cols};
}

}  // namespace packdot
