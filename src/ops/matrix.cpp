#include "packdot/matrix.h"

#include <algorithm>

#include "core/check.h"
#include "ops/backend.h"

namespace packdot {

int64_t Matrix::rows() const { return data_ ? data_->rows : 0; }

int64_t Matrix::cols() const { return data_ ? data_->cols : 0; }

int Matrix::experts() const { return data_ ? data_->experts : 0; }

size_t Matrix::nbytes() const {
  if (!data_) return 0;
  size_t bytes = 0;
  for (const MatrixSegment& segment : data_->segments) bytes += segment.weights->nbytes();
  return bytes;
}

bool Matrix::uniform() const { return !data_ || data_->segments.size() == 1; }

DType Matrix::preferred_input() const {
  if (!data_) return DType::F32;
  const DType first = data_->segments.front().weights->preferred_input();
  const bool agreed = std::ranges::all_of(data_->segments, [&](const MatrixSegment& segment) {
    return segment.weights->preferred_input() == first;
  });
  return agreed ? first : DType::F32;
}

Tensor Matrix::memory() const {
  check(data_ && uniform(), "only a matrix of one layout has its weights in one piece");
  check(data_->experts == 0, "a matrix of experts does not share its memory");
  const Weights& weights = *data_->segments.front().weights;
  check(weights.memory() != nullptr, "{} does not share the memory of its weights",
        data_->backend->info().name);
  return {weights.memory(), DType::U8, 1, static_cast<int64_t>(weights.nbytes())};
}

}  // namespace packdot
