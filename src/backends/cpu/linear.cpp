// What all schemes share: the prologue, the division of work, and the epilogue.
#include "backends/cpu/linear.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "core/hadamard.h"
#include "core/math.h"

PACKDOT_SIMD_BEGIN

namespace {

/// A task computes this many columns of y, for at most kTaskTokens tokens.
constexpr int64_t kStripWidth = 32;
constexpr int64_t kTaskTokens = 256;
/// No kernel's batch is larger.
constexpr int64_t kLargestBatch = 8;
/// With SwiGLU a token has the sums of a strip of gate rows and then those of the up rows, which
/// may start anywhere in a tile.
constexpr int64_t kMostSums = 2 * kStripWidth + kTileRows;
static_assert(kStripWidth % kTileRows == 0);

const LinearKernel& kernel_of(const Linear& op, const MatrixSegment& segment) {
  const SchemeId scheme = segment.layout.scheme;
  if (op.activations == Activations::Floats) return widening_kernel(scheme);
  if (op.activations == Activations::Int8Rows) return row_scaled_kernel(scheme);
  return scheme_of(scheme).dense() ? dense_kernel(scheme) : integer_kernel(scheme);
}

/// How many tokens go through the kernel in batches, with any padding. The rest go one by one.
int64_t batched_tokens(const LinearKernel& kernel, int64_t tokens) {
  if (tokens == 1) return 0;
  const int64_t rest = tokens % kernel.batch;
  return tokens - rest + (rest >= kernel.worth_padding ? kernel.batch : 0);
}

struct Buffers {
  Buffers(const Linear& op, Workspace& workspace) {
    for (const MatrixSegment& segment : op.weights.data().segments) {
      const InputFormat& format = *kernel_of(op, segment).input;
      input_stride = std::max(input_stride, ceil_div(op.x.cols, format.span) * format.span_bytes);
    }
    // An odd number of lines spreads the tokens over the sets of the cache.
    input_stride = round_up(input_stride, kCacheLine) | kCacheLine;
    row = workspace.own<float>(round_up(op.x.cols, kSuperGroup));
    sums = workspace.own<float>((std::min(op.x.rows, kTaskTokens) + kLargestBatch) * kMostSums);
    input = workspace.own<std::byte>(input_stride);
    if (op.x.rows > 1)
      input = workspace.shared<std::byte>((op.x.rows + kLargestBatch) * input_stride);
  }

  float* row;
  float* sums;
  /// Each thread converts a lone token for itself, which is quicker than waiting for another.
  std::byte* input;
  int64_t input_stride = 0;
};

void convert_token(const Linear& op, int64_t token, const InputFormat& format,
                   const Buffers& buffers) {
  const int64_t spans = ceil_div(op.x.cols, format.span);
  std::byte* const records = buffers.input + token * buffers.input_stride;
  const bool prologue = op.norm.weight || op.modulation.scale || op.rotation > 0;
  if (op.x.type == DType::F32 && !prologue && spans * format.span == op.x.cols) {
    return format.convert(op.x.row<float>(token), spans, records);
  }
  normalize(row_of(op.x, token), op.norm, row_of(buffers.row, op.x.cols));
  if (op.modulation.scale) modulate(row_of(buffers.row, op.x.cols), op.modulation);
  if (op.rotation > 0) rotate({buffers.row, static_cast<size_t>(op.x.cols)}, op.rotation);
  std::fill(buffers.row + op.x.cols, buffers.row + spans * format.span, 0.0F);
  format.convert(buffers.row, spans, records);
}

void convert_input(const Linear& op, const InputFormat& format, const Buffers& buffers,
                   Worker& worker) {
  if (op.x.rows == 1) return convert_token(op, 0, format, buffers);
  for (const int64_t token : worker.share(op.x.rows + kLargestBatch)) {
    if (token < op.x.rows) {
      convert_token(op, token, format, buffers);
    } else {
      std::memset(buffers.input + token * buffers.input_stride, 0, buffers.input_stride);
    }
  }
}

/// The tokens of a task, and the number of its columns.
struct Extent {
  int64_t first_token;
  int64_t tokens;
  int64_t width;
};

/// A task's results on their way through the epilogue. Each step is a short loop of its own.
struct Strip : Extent {
  float* data;
  int64_t stride;

  /// Either vector may be absent.
  HWY_INLINE void scale_and_shift(const Tensor& scales, int64_t first_scale, const Tensor& shifts,
                                  int64_t first_shift) const {
    if (!scales && !shifts) return;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats scale = scales ? row_of(scales, 0).get(first_scale + i) : splat(1);
      const Floats shift = shifts ? row_of(shifts, 0).get(first_shift + i) : splat(0);
      for (int64_t t = 0; t < tokens; ++t)
        store(hn::MulAdd(load(at(t, i)), scale, shift), at(t, i));
    }
  }

  HWY_INLINE void apply_swiglu(const Strip& ups) const {
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t i = 0; i < width; i += kLanes)
        store(swiglu(load(at(t, i)), load(ups.at(t, i))), at(t, i));
    }
  }

  HWY_INLINE void write(Tensor y, Tensor residual, int64_t column) const {
    // Rows of y lie too far apart for the hardware to fetch them ahead.
    constexpr int64_t kTokensAhead = 8;
    for (int64_t t = 0; t < tokens; ++t) {
      const Row later = row_of(y, first_token + std::min(t + kTokensAhead, tokens - 1));
      __builtin_prefetch(later.at(column), 1);
      __builtin_prefetch(later.at(column + width - 1), 1);
      const Row to = row_of(y, first_token + t).slice(column, width);
      if (residual) {
        const Row from = row_of(residual, first_token + t).slice(column, width);
        for (int64_t i = 0; i < width; i += kLanes) to.set(i, from.get(i) + load(at(t, i)));
      } else {
        for (int64_t i = 0; i < width; i += kLanes) to.set(i, load(at(t, i)));
      }
    }
  }

  HWY_INLINE float* at(int64_t token, int64_t index) const { return data + token * stride + index; }
};

/// The part of y that one segment of the weights gives.
class SegmentProduct {
 public:
  SegmentProduct(const Linear& op, const MatrixSegment& segment, const Buffers& buffers,
                 int threads)
      : op_(op),
        segment_(segment),
        weights_(tiles_of(segment)),
        kernel_(kernel_of(op, segment)),
        buffers_(buffers),
        outputs_(op.swiglu ? segment.rows / 2 : segment.rows),
        strips_(ceil_div(outputs_, kStripWidth)),
        sums_stride_(op.swiglu ? kMostSums : kStripWidth) {
    // Every task unpacks its weights anew, so tokens are divided only as far as balance needs.
    constexpr int64_t kTasksPerThread = 8;
    constexpr int64_t kFewestTokens = 32;
    const int64_t parts =
        std::max(ceil_div(op.x.rows, kTaskTokens),
                 std::min(kTasksPerThread * threads / strips_, op.x.rows / kFewestTokens));
    task_tokens_ = round_up(ceil_div(op.x.rows, parts), kernel_.batch);
  }

  int64_t tasks() const { return strips_ * ceil_div(op_.x.rows, task_tokens_); }

  void compute(int64_t task) const {
    const int64_t token = task / strips_ * task_tokens_;
    const int64_t row = task % strips_ * kStripWidth;
    const Extent extent = {token, std::min(task_tokens_, op_.x.rows - token),
                           std::min(kStripWidth, outputs_ - row)};
    const int64_t column = segment_.first_row + row;

    std::fill_n(buffers_.sums, round_up(extent.tokens, kernel_.batch) * sums_stride_, 0.0F);
    const Strip sums = multiply(extent, row, buffers_.sums);
    if (op_.swiglu)
      sums.apply_swiglu(multiply(extent, outputs_ + row, buffers_.sums + kStripWidth));
    if (op_.gate) sums.scale_and_shift(op_.gate, column, {}, 0);
    sums.write(op_.y, op_.residual, column);
  }

 private:
  /// The strip that starts at a row of the segment, with its row scales and bias applied.
  Strip multiply(const Extent& extent, int64_t row, float* memory) const {
    const int64_t batched = batched_tokens(kernel_, extent.tokens);
    const int64_t first_tile = row / kTileRows;
    for (int64_t tile = first_tile; tile * kTileRows < row + extent.width; ++tile) {
      float* const sums = memory + (tile - first_tile) * kTileRows;
      if (batched > 0) kernel_.multiply_batches(job(tile, extent.first_token, batched, sums));
      for (int64_t t = batched; t < extent.tokens; ++t) {
        kernel_.multiply_one(job(tile, extent.first_token + t, 1, sums + t * sums_stride_));
      }
    }
    const Strip sums = {extent, memory + row % kTileRows, sums_stride_};
    sums.scale_and_shift(weights_.row_scales(), row, op_.bias, segment_.first_row + row);
    return sums;
  }

  TileJob job(int64_t tile, int64_t token, int64_t tokens, float* sums) const {
    return {.weights = weights_,
            .tile = tile,
            .input = buffers_.input + token * buffers_.input_stride,
            .input_stride = buffers_.input_stride,
            .tokens = tokens,
            .sums = sums,
            .sums_stride = sums_stride_};
  }

  const Linear& op_;
  const MatrixSegment& segment_;
  const TiledWeights& weights_;
  const LinearKernel& kernel_;
  const Buffers& buffers_;
  int64_t outputs_;
  int64_t strips_;
  int64_t sums_stride_;
  int64_t task_tokens_;
};

}  // namespace

void reserve(const Linear& op, Workspace& workspace) { Buffers(op, workspace); }

std::string details(const Linear& op) {
  std::string text;
  for (const MatrixSegment& segment : op.weights.data().segments) {
    const LinearKernel& kernel = kernel_of(op, segment);
    const int64_t batched = batched_tokens(kernel, op.x.rows);
    const int tokens = batched == 0                     ? 1
                       : batched < kernel.largest_batch ? kernel.batch
                                                        : kernel.largest_batch;
    text +=
        fmt::format("{}{} by {}, tile {}x{}", text.empty() ? "" : "; ",
                    scheme_of(segment.layout.scheme).name, kernel.input->name, tokens, kTileRows);
  }
  return text;
}

void run(const Linear& op, Worker& worker, Workspace& workspace) {
  const Buffers buffers(op, workspace);
  const InputFormat* converted = nullptr;
  for (const MatrixSegment& segment : op.weights.data().segments) {
    if (const InputFormat* format = kernel_of(op, segment).input; format != converted) {
      convert_input(op, *format, buffers, worker);
      converted = format;
    }
    const SegmentProduct product(op, segment, buffers, workspace.threads());
    for (const int64_t task : worker.share(product.tasks())) product.compute(task);
  }
}

PACKDOT_SIMD_END
