#include "ops/lora.h"

#include "backends/cpu/kernels.h"

PACKDOT_SIMD_BEGIN
namespace {

/// Tokens go in bands, whose inputs stay in the cache while a task's rows of a or b pass them.
class LoraProducts {
 public:
  LoraProducts(const AddLora& op, Workspace& workspace)
      : op_(op),
        shape_(op),
        stride_(round_up(op.x.cols, kLanes)),
        x_(workspace.shared<float>(op.x.rows * stride_)),
        narrow_(workspace.shared<float>(op.x.rows * shape_.all_ranks())),
        columns_(workspace.own<float>(2 * shape_.rank * kStripCols)) {}

  void run(Worker& worker) const {
    const int64_t bands = ceil_div(op_.x.rows, kBandTokens);
    for (const int64_t m : worker.share(op_.x.rows)) {
      float* const x = x_ + m * stride_;
      normalize(row_of(op_.x, m), op_.norm, row_of(x, op_.x.cols));
      std::fill(x + op_.x.cols, x + stride_, 0.0F);
    }
    const int64_t groups = shape_.all_ranks() / kRanksAtOnce;
    for (const int64_t task : worker.share(bands * groups)) {
      const int64_t first = task / groups * kBandTokens;
      for (int64_t m = first; m < std::min(first + kBandTokens, op_.x.rows); ++m) {
        if (shape_.has(adapter_of(m))) shrink(m, task % groups * kRanksAtOnce);
      }
    }
    const int64_t strips = ceil_div(op_.y.cols, kStripCols);
    for (const int64_t task : worker.share(bands * strips))
      expand(task / strips * kBandTokens, task % strips * kStripCols);
  }

 private:
  static constexpr int64_t kBandTokens = 32;
  static constexpr int kRanksAtOnce = 8;
  static constexpr int64_t kStripCols = 64;

  int32_t adapter_of(int64_t m) const { return op_.adapters.row<int32_t>(0)[m]; }
  float* narrow_of(int64_t m) const { return narrow_ + m * shape_.all_ranks(); }

  void shrink(int64_t m, int64_t rank) const {
    Floats sums[kRanksAtOnce];
    PACKDOT_UNROLL
    for (Floats& sum : sums) sum = splat(0);
    const int64_t first = adapter_of(m) * shape_.all_ranks() + rank;
    for (int64_t k = 0; k < op_.x.cols; k += kLanes) {
      const Floats x = load(x_ + m * stride_ + k);
      PACKDOT_UNROLL
      for (int i = 0; i < kRanksAtOnce; ++i)
        sums[i] = hn::MulAdd(row_of(op_.a, first + i).get(k), x, sums[i]);
    }
    PACKDOT_UNROLL
    for (int i = 0; i < kRanksAtOnce; ++i) narrow_of(m)[rank + i] = sum_of(sums[i]);
  }

  /// A strip of b as rows of one rank each, so that no sum crosses lanes.
  void transpose(int32_t adapter, int64_t first, int64_t count, float* to) const {
    const Tensor rows = op_.b.slice_rows(adapter * op_.product.cols + first, count);
    for (int64_t rank = 0; rank < shape_.rank; rank += kLanes) {
      for (int64_t col = 0; col < kStripCols; ++col) {
        float lanes[kLanes];
        store(col < count ? row_of(rows, col).get(rank) : splat(0), lanes);
        PACKDOT_UNROLL
        for (int i = 0; i < kLanes; ++i) to[(rank + i) * kStripCols + col] = lanes[i];
      }
    }
  }

  /// A vector of the product from column `first` on, with the update from those `columns`.
  Floats adapted(int64_t m, int64_t first, const float* columns) const {
    Floats sum = row_of(op_.product, m).get(first);
    if (!shape_.has(adapter_of(m))) return sum;
    const Floats lane = hn::Iota(kF32, 0);
    for (int part = shape_.part_of(first); part <= shape_.part_of(first + kLanes - 1); ++part) {
      const float* const narrow = narrow_of(m) + part * shape_.rank;
      Floats update = splat(0);
      for (int64_t rank = 0; rank < shape_.rank; ++rank)
        update = hn::MulAdd(splat(narrow[rank]), load(columns + rank * kStripCols), update);
      const auto from = [&](int64_t col) { return static_cast<float>(col - first); };
      const auto own = hn::And(lane >= splat(from(shape_.start_of(part))),
                               lane < splat(from(shape_.ends[part])));
      sum = sum + hn::IfThenElseZero(own, update);
    }
    return sum;
  }

  void expand(int64_t first_token, int64_t first) const {
    const ActivationTerms terms(op_.activation);
    const int64_t count = std::min(kStripCols, op_.y.cols - first);
    float* const ups = columns_ + shape_.rank * kStripCols;
    int32_t transposed = -1;
    for (int64_t m = first_token; m < std::min(first_token + kBandTokens, op_.x.rows); ++m) {
      if (shape_.has(adapter_of(m)) && adapter_of(m) != transposed) {
        transposed = adapter_of(m);
        transpose(transposed, first, count, columns_);
        if (op_.swiglu) transpose(transposed, op_.y.cols + first, count, ups);
      }
      for (int64_t i = 0; i < count; i += kLanes) {
        Floats value = adapted(m, first + i, columns_ + i);
        if (op_.swiglu) value = activate(terms, value, adapted(m, op_.y.cols + first + i, ups + i));
        if (op_.residual) value = value + row_of(op_.residual, m).get(first + i);
        row_of(op_.y, m).set(first + i, value);
      }
    }
  }

  const AddLora& op_;
  LoraShape shape_;
  int64_t stride_;
  float* x_;  ///< normalised, and padded with zeros
  float* narrow_;
  float* columns_;
};

}  // namespace

void reserve(const AddLora& op, Workspace& workspace) { LoraProducts(op, workspace); }

void run(const AddLora& op, Worker& worker, Workspace& workspace) {
  LoraProducts(op, workspace).run(worker);
}

PACKDOT_SIMD_END
