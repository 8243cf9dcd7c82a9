#include "backends/cpu/factor.h"
#include "backends/cpu/kernels.h"

PACKDOT_SIMD_BEGIN
namespace {

/// Takes a band of tokens at a time, whose rows it sorts by head.
class HeadProduct {
 public:
  HeadProduct(const HeadLinear& op, Workspace& workspace)
      : op_(op),
        heads_(op.weights.experts()),
        band_(std::min(op.x.rows / heads_, kTaskTokens)),
        factor_(op.weights.data().segments.front(), heads_, band_ * heads_, workspace),
        row_(workspace.own<float>(round_up(op.x.cols, kSuperGroup))),
        sums_(workspace.own<float>((band_ + kLargestBatch) * kSumsStride)) {}

  void run(Worker& worker) const {
    const int64_t strips = ceil_div(op_.y.cols, kStripWidth);
    for (int64_t first = 0; first < op_.x.rows; first += band_ * heads_) {
      const int64_t rows = std::min(band_ * heads_, op_.x.rows - first), tokens = rows / heads_;
      for (const int64_t i : worker.share(rows)) {
        if (i == 0) factor_.clear_after(rows);
        copy(row_of(op_.x, first + i), row_of(row_, op_.x.cols));
        factor_.convert(row_, i % heads_ * tokens + i / heads_);
      }
      for (const int64_t task : worker.share(heads_ * strips))
        multiply(op_.y.slice_rows(first, rows), task / strips, task % strips * kStripWidth);
    }
  }

 private:
  /// A strip may start anywhere in a tile.
  static constexpr int64_t kSumsStride = kStripWidth + kTileRows;

  void multiply(const Tensor& band, int64_t head, int64_t row) const {
    const int64_t tokens = band.rows / heads_;
    const Extent extent = {head * tokens, tokens, std::min(kStripWidth, band.cols - row)};
    const StripProduct product = factor_.product(kSumsStride);
    product.clear(extent, sums_);
    Strip sums = product.multiply(extent, head * factor_.expert_rows + row, sums_);
    sums.first_token = 0;
    sums.write({band.row(head), band.type, tokens, band.cols, band.stride * heads_}, {}, row);
  }

  const HeadLinear& op_;
  int64_t heads_;
  int64_t band_;
  Factor factor_;
  float* row_;
  float* sums_;
};

}  // namespace

void reserve(const HeadLinear& op, Workspace& workspace) { HeadProduct(op, workspace); }

void run(const HeadLinear& op, Worker& worker, Workspace& workspace) {
  HeadProduct(op, workspace).run(worker);
}

PACKDOT_SIMD_END
