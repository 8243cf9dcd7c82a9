#pragma once

#include <memory>

#include "backends/cuda/gpu.h"
#include "backends/cuda/layout.h"
#include "ops/backend.h"

namespace packdot::cuda {

/// All of a TiledMatrix but its pointers.
TiledMatrix measure_tiles(const Layout& layout, int64_t rows, int64_t cols);

/// A matrix segment on the device, laid out as layout.h describes.
class TiledWeights final : public Weights {
 public:
  TiledWeights(const Gpu& gpu, const RowSource& source, int threads);

  size_t nbytes() const override { return nbytes_; }
  DType preferred_input() const override;
  const TiledMatrix& matrix() const { return matrix_; }

 private:
  SchemeId scheme_;
  TiledMatrix matrix_;
  size_t nbytes_;
  std::shared_ptr<void> memory_;
};

inline const TiledMatrix& tiled(const MatrixSegment& segment) {
  return static_cast<const TiledWeights&>(*segment.weights).matrix();
}

}  // namespace packdot::cuda
