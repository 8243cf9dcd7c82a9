#pragma once

#include <memory>

#include "backends/cuda/gpu.h"
#include "backends/cuda/layout.h"
#include "ops/backend.h"

namespace packdot::cuda {

struct FetchArgs;

/// All of a TiledMatrix but its pointers.
TiledMatrix measure_tiles(const Layout& layout, int64_t rows, int64_t cols);

/// A matrix segment on the device, laid out as layout.h describes.
class TiledWeights final : public Weights {
 public:
  TiledWeights(const Gpu& gpu, const RowSource& source, int threads);
  /// Writes nothing. If `memory` is null, it allocates its own.
  TiledWeights(const Gpu& gpu, const WeightsShape& shape, std::byte* memory);

  size_t nbytes() const override { return nbytes_; }
  void* memory() const override { return const_cast<std::byte*>(matrix_.tiles); }
  DType preferred_input() const override;
  const TiledMatrix& matrix() const { return matrix_; }
  /// RowFold::factor of each tile's rows. Null unless the matrix folds well.
  const float* fold_factors() const { return fold_factors_; }
  /// Null unless the weights lie on the host, and this is only the room that they are fetched to.
  const FetchArgs* fetch() const { return fetch_.get(); }
  void set_fetch(std::shared_ptr<const FetchArgs> args) { fetch_ = std::move(args); }
  /// Holds a copy of the tiles on the host.
  RowReader read(const Gpu& gpu) const;

 private:
  /// The rows' scales follow the tiles.
  int64_t scales_at() const { return experts_ * matrix_.bytes(); }

  /// And the factors for folding follow them, at the end.
  int64_t fold_count() const;

  SchemeId scheme_;
  int experts_;
  TiledMatrix matrix_;
  size_t nbytes_;
  std::shared_ptr<void> owned_;
  const float* fold_factors_ = nullptr;
  std::shared_ptr<const FetchArgs> fetch_;
};

inline const TiledWeights& tiled_weights(const MatrixSegment& segment) {
  return static_cast<const TiledWeights&>(*segment.weights);
}

inline const TiledMatrix& tiled(const MatrixSegment& segment) {
  return tiled_weights(segment).matrix();
}

}  // namespace packdot::cuda
