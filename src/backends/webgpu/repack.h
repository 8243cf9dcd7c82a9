#pragma once

#include <memory>
#include <vector>

#include "backends/webgpu/kernel.h"
#include "backends/webgpu/layout.h"
#include "ops/backend.h"

namespace packdot::webgpu {

/// As many quads as fit a binding, in a buffer of their own. Those of experts follow each other.
struct Piece {
  std::shared_ptr<Memory> memory;
  int64_t first_quad;
  int64_t quads;
};

struct QuadWeights final : Weights {
  QuadWeights(const QuadLayout& layout, int count) : shape(layout), experts(count) {}

  size_t nbytes() const override { return 4 * shape.words * quads(); }
  int64_t quads() const { return experts * shape.quads(); }

  /// Gives a kernel what shaders/weights.wgsl needs to read a piece, and runs.wgsl its `runs`.
  void bind(Kernel& kernel, const Piece& piece, const Tensor& runs = {}) const;

  QuadLayout shape;  ///< of one expert
  int experts;
  std::vector<Piece> pieces;
  std::shared_ptr<Memory> grid;  ///< the levels of each point, which all matrices of a scheme share
};

inline const QuadWeights& weights_of(const MatrixSegment& segment) {
  return static_cast<const QuadWeights&>(*segment.weights);
}

std::unique_ptr<const Weights> load(Gpu& gpu, const RowSource& source, int threads);
RowReader read(Gpu& gpu, const Weights& weights);

}  // namespace packdot::webgpu
