// The layout has a row in each lane, and this product sums over rows. So it computes yᵀ, with a
// token in each lane: weights are widened to f32 a patch at a time, as they lie, and broadcast.
#include "backends/cpu/kernels.h"
#include "backends/cpu/multiply.h"
#include "backends/cpu/widen.h"

PACKDOT_SIMD_BEGIN
namespace {

/// A patch, and its part of x, stay in the first-level cache. A task takes one strip of patches.
constexpr int64_t kPatchRows = 64;
constexpr int64_t kPatchCols = 64;
/// The columns of y, and the vectors of tokens, whose sums fill the registers.
constexpr int kSumCols = kRegisters / 4;
constexpr int kSumVectors = 3;
/// A strip's sums for this many tokens stay in the second-level cache.
constexpr int64_t kBandTokens = 768;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
static_assert(kPatchRows % kTileRows == 0 && kPatchCols % kSumCols == 0);

/// Stores `count` columns of a tile from `first` on, kPatchRows floats apart. It may store the rest
/// of the patch's columns too.
template <SchemeId kId>
void widen_tile(const TiledWeights& weights, int64_t tile, int64_t first, int64_t count,
                float* to) {
  if constexpr (scheme_of(kId).dense()) {
    constexpr DType kType = kId == SchemeId::F32   ? DType::F32
                            : kId == SchemeId::F16 ? DType::F16
                                                   : DType::BF16;
    for (int panel = 0; panel < kPanels; ++panel) {
      const std::byte* from = weights.tile(tile) + panel * weights.panel_stride();
      for (int64_t col = 0; col < count; ++col) {
        store(load(from + (first + col) * kLanes * size_of(kType), kType),
              to + col * kPatchRows + int64_t{panel} * kLanes);
      }
    }
  } else {
    constexpr int kSpan = Integer<kId>::kSpan;
    constexpr int kStep = std::min<int>(kSpan, kPatchCols);
    for (int64_t col = 0; col < count; col += kStep) {
      const PackedSpan<kId> span(weights, tile, (first + col) / kSpan);
      for (int panel = 0; panel < kPanels; ++panel) {
        widen<kStep>(span, panel, static_cast<int>(first % kSpan),
                     to + col * kPatchRows + int64_t{panel} * kLanes, kPatchRows);
      }
    }
  }
}

template <SchemeId kId>
struct WidenTileOf {
  static constexpr auto kValue = widen_tile<kId>;
};

template <int kVectors>
void multiply_patch(Product product, int64_t cols) {
  for (int64_t col = 0; col < cols; col += kSumCols) {
    multiply_add<kSumCols, kVectors>(product);
    product.a += kSumCols * product.a_stride;
    product.c += kSumCols * product.c_stride;
  }
}

class TransposedProduct {
 public:
  TransposedProduct(const TransposedLinear& op, Workspace& workspace)
      : op_(op),
        weights_(tiles_of(op.weights.data().segments.front())),
        threads_(workspace.threads()),
        band_(round_up(ceil_div(op.x.rows, ceil_div(op.x.rows, kBandTokens)), kLanes)),
        sums_stride_(round_up(band_, kLineFloats) | kLineFloats),
        x_(workspace.shared<float>(band_ * op.x.cols)),
        patch_(workspace.own<float>(kPatchCols * kPatchRows)),
        sums_(workspace.own<float>(kPatchCols * sums_stride_)) {}

  void run(Worker& worker) const {
    const int64_t strips = ceil_div(op_.y.cols, kPatchCols);
    const int64_t patches = ceil_div(op_.x.cols, kPatchRows);
    std::fill_n(patch_, kPatchCols * kPatchRows, 0.0F);
    for (int64_t first = 0; first < op_.x.rows; first += band_) {
      const int64_t tokens = std::min(band_, op_.x.rows - first);
      const Tensor x = op_.x.slice_rows(first, tokens), y = op_.y.slice_rows(first, tokens);
      for (const int64_t task : worker.share(ceil_div(tokens, kLanes) * patches))
        transpose(x, task / patches * kLanes, task % patches * kPatchRows);

      // Every task widens its weights anew, so tokens are divided only as far as balance needs.
      constexpr int64_t kTasksPerThread = 4;
      constexpr int64_t kStep = int64_t{kSumVectors} * kLanes;
      const int64_t parts = ceil_div(kTasksPerThread * threads_, strips);
      const int64_t part = std::max(round_up(ceil_div(tokens, parts), kStep), 2 * kStep);
      for (const int64_t task : worker.share(ceil_div(tokens, part) * strips)) {
        const int64_t token = task / strips * part, col = task % strips * kPatchCols;
        compute(y.slice_rows(token, std::min(part, tokens - token))
                    .slice_cols(col, std::min(kPatchCols, y.cols - col)),
                token, col);
      }
    }
  }

 private:
  /// The vector of tokens from `token` on that meets a row of the weights.
  float* vector_at(int64_t token, int64_t row) const {
    return x_ + token * op_.x.cols + row * kLanes;
  }

  /// Makes the vectors for a patch's rows, and applies their scales.
  void transpose(const Tensor& x, int64_t token, int64_t row) const {
    const int64_t count = std::min(kPatchRows, x.cols - row);
    const Tensor& scales = weights_.row_scales();
    float* const to = vector_at(token, row);
    for (int lane = 0; lane < kLanes; ++lane) {
      float values[kPatchRows] = {};
      for (int64_t i = 0; i < count && token + lane < x.rows; i += kLanes) {
        const Floats scale = scales ? row_of(scales, 0).get(row + i) : splat(1);
        store(row_of(x, token + lane).get(row + i) * scale, values + i);
      }
      for (int64_t i = 0; i < count; ++i) to[i * kLanes + lane] = values[i];
    }
  }

  /// `y` is the part of the band's results that starts at this token and column.
  void compute(const Tensor& y, int64_t token, int64_t col) const {
    const auto widen_one = kSchemeTable<WidenTileOf>[static_cast<size_t>(weights_.layout().scheme)];
    const int64_t vectors = ceil_div(y.rows, kLanes);
    for (int64_t k = 0; k < kPatchCols; ++k)
      std::fill_n(sums_ + k * sums_stride_, vectors * kLanes, 0.0F);
    for (int64_t row = 0; row < op_.x.cols; row += kPatchRows) {
      const int64_t depth = std::min(kPatchRows, op_.x.cols - row);
      for (int64_t i = 0; i < depth; i += kTileRows)
        widen_one(weights_, (row + i) / kTileRows, col, y.cols, patch_ + i);
      for (int64_t v = 0; v < vectors; v += kSumVectors) {
        constexpr std::array kByVectors = {multiply_patch<1>, multiply_patch<2>,
                                           multiply_patch<kSumVectors>};
        kByVectors[std::min<int64_t>(vectors - v, kSumVectors) - 1](
            {.a = patch_,
             .a_stride = kPatchRows,
             .b = vector_at(token + v * kLanes, row),
             .b_stride = kLanes,
             .b_step = op_.x.cols * kLanes,
             .c = sums_ + v * kLanes,
             .c_stride = sums_stride_,
             .depth = depth},
            y.cols);
      }
    }
    for (int64_t m = 0; m < y.rows; ++m) {
      float values[kPatchCols];
      for (int64_t k = 0; k < y.cols; ++k) values[k] = sums_[k * sums_stride_ + m];
      copy(row_of(values, y.cols), row_of(y, m));
    }
  }

  const TransposedLinear& op_;
  const TiledWeights& weights_;
  int threads_;
  int64_t band_;
  int64_t sums_stride_;  ///< an odd number of lines, which spreads them over the sets of the cache
  float* x_;
  float* patch_;
  float* sums_;
};

}  // namespace

void reserve(const TransposedLinear& op, Workspace& workspace) { TransposedProduct(op, workspace); }

void run(const TransposedLinear& op, Worker& worker, Workspace& workspace) {
  TransposedProduct(op, workspace).run(worker);
}

PACKDOT_SIMD_END
