// A task prepares a patch of the picture, with its border, and multiplies it in place: the taps of
// one kernel row cover adjacent pixels, so their channels are one run of memory, and no window is
// ever copied out.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/multiply.h"
#include "core/math.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN

namespace {

/// A larger patch reads the weights less often, and has less border for its area.
constexpr int64_t kPatchHeight = 8;
constexpr int64_t kPatchWidth = 24;
static_assert(kPatchWidth % kProductRows == 0);

struct Buffers {
  Buffers(const Convolution& op, Workspace& workspace)
      : input(workspace.own<float>((kPatchHeight + 2) * (kPatchWidth + 2) * op.x.cols)),
        sums(workspace.own<float>(kPatchHeight * kPatchWidth * kTileRows)) {}

  float* input;
  float* sums;  ///< for one tile of the weights
};

class Patch {
 public:
  static int64_t count(const ConvolutionShape& shape) {
    return ceil_div(shape.height, kPatchHeight) * ceil_div(shape.width, kPatchWidth);
  }

  Patch(const Convolution& op, const Buffers& buffers, int64_t index)
      : op_(op),
        shape_(op),
        weights_(tiles_of(op.weights.data().segments.front())),
        buffers_(buffers),
        top_(index / ceil_div(shape_.width, kPatchWidth) * kPatchHeight),
        left_(index % ceil_div(shape_.width, kPatchWidth) * kPatchWidth),
        height_(std::min(kPatchHeight, shape_.height - top_)),
        width_(std::min(kPatchWidth, shape_.width - left_)) {}

  void compute() const {
    prepare();
    const SchemeId scheme = weights_.layout().scheme;
    for (int64_t tile = 0; tile * kTileRows < op_.y.cols; ++tile) {
      std::fill_n(buffers_.sums, height_ * kPatchWidth * kTileRows, 0.0F);
      switch (scheme) {
        case SchemeId::F16: multiply<DType::F16>(tile); break;
        case SchemeId::BF16: multiply<DType::BF16>(tile); break;
        default: multiply<DType::F32>(tile);
      }
      write(tile * kTileRows);
    }
  }

 private:
  HWY_INLINE float* input(int64_t row, int64_t col) const {
    return buffers_.input + (row * (kPatchWidth + 2) + col) * op_.x.cols;
  }
  HWY_INLINE float* sums(int64_t row, int64_t col) const {
    return buffers_.sums + (row * kPatchWidth + col) * kTileRows;
  }

  void prepare() const {
    const int border = shape_.side / 2;
    for (int64_t row = 0; row < height_ + 2 * border; ++row) {
      for (int64_t col = 0; col < round_up(width_, kProductRows) + 2 * border; ++col) {
        const int64_t source = shape_.source(top_ + row - border, left_ + col - border);
        const Row to = row_of(input(row, col), op_.x.cols);
        if (source < 0) {
          clear(to);
        } else {
          activate(row_of(op_.x, source), to);
        }
      }
    }
  }

  HWY_INLINE void activate(Row from, Row to) const {
    for (int64_t c = 0; c < from.size; c += kLanes) {
      Floats values = from.get(c);
      if (op_.factors) {
        values = hn::MulAdd(values, row_of(op_.factors, 0).get(c), row_of(op_.factors, 1).get(c));
      }
      to.set(c, op_.silu ? swiglu(values, splat(1)) : values);
    }
  }

  template <DType kType>
  HWY_NOINLINE void multiply(int64_t tile) const {
    const int64_t run = shape_.side * op_.x.cols;
    for (int64_t kernel_row = 0; kernel_row < shape_.side; ++kernel_row) {
      for (int64_t first = 0; first < run; first += kCachedCols) {
        const std::byte* const panels =
            weights_.tile(tile) + (kernel_row * run + first) * kLanes * size_of(kType);
        for (int64_t row = 0; row < height_; ++row) {
          for (int64_t col = 0; col < width_; col += kProductRows) {
            multiply_add<kProductRows, kPanels, kType>({
                .a = input(row + kernel_row, col) + first,
                .a_stride = op_.x.cols,
                .b = panels,
                .b_stride = kLanes,
                .b_step = weights_.panel_stride() / size_of(kType),
                .c = sums(row, col),
                .c_stride = kTileRows,
                .depth = std::min(kCachedCols, run - first),
            });
          }
        }
      }
    }
  }

  void write(int64_t first) const {
    for (int64_t n = first; n < std::min(first + kTileRows, op_.y.cols); n += kLanes) {
      const Floats bias = op_.bias ? row_of(op_.bias, 0).get(n) : splat(0);
      for (int64_t row = 0; row < height_; ++row) {
        for (int64_t col = 0; col < width_; ++col) {
          const int64_t pixel = (top_ + row) * shape_.width + left_ + col;
          const Floats values = load(sums(row, col) + n - first) + bias;
          row_of(op_.y, pixel)
              .set(n, op_.residual ? values + row_of(op_.residual, pixel).get(n) : values);
        }
      }
    }
  }

  const Convolution& op_;
  ConvolutionShape shape_;
  const TiledWeights& weights_;
  const Buffers& buffers_;
  int64_t top_;
  int64_t left_;
  int64_t height_;
  int64_t width_;
};

}  // namespace

void reserve(const Convolution& op, Workspace& workspace) { Buffers(op, workspace); }

void run(const Convolution& op, Worker& worker, Workspace& workspace) {
  const Buffers buffers(op, workspace);
  for (const int64_t index : worker.share(Patch::count(ConvolutionShape(op)))) {
    Patch(op, buffers, index).compute();
  }
}

PACKDOT_SIMD_END
