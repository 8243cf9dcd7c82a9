// What all schemes share: the prologue, the division of work, and the epilogue.
#include "backends/cpu/linear.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/strip.h"
#include "core/hadamard.h"
#include "core/math.h"

PACKDOT_SIMD_BEGIN

namespace {

/// With SwiGLU a token has the sums of a strip of gate rows and then those of the up rows, which
/// may start anywhere in a tile.
constexpr int64_t kMostSums = 2 * kStripWidth + kTileRows;

const LinearKernel& kernel_of(const Linear& op, const MatrixSegment& segment) {
  const SchemeId scheme = segment.layout.scheme;
  if (op.activations == Activations::Floats) return widening_kernel(scheme);
  if (op.activations == Activations::Int8Rows) return row_scaled_kernel(scheme);
  return default_kernel(scheme);
}

struct Buffers {
  Buffers(const Linear& op, Workspace& workspace) {
    for (const MatrixSegment& segment : op.weights.data().segments) {
      input_stride =
          std::max(input_stride, record_stride(*kernel_of(op, segment).input, op.x.cols));
    }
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
  apply_signs(row_of(buffers.row, op.x.cols), op.signs);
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

/// The part of y that one segment of the weights gives.
class SegmentProduct {
 public:
  SegmentProduct(const Linear& op, const MatrixSegment& segment, const Buffers& buffers,
                 int threads)
      : op_(op),
        segment_(segment),
        product_{tiles_of(segment), kernel_of(op, segment), buffers.input, buffers.input_stride,
                 op.swiglu ? kMostSums : kStripWidth},
        buffers_(buffers),
        outputs_(op.swiglu ? segment.rows / 2 : segment.rows),
        strips_(ceil_div(outputs_, kStripWidth)) {
    // Every task unpacks its weights anew, so tokens are divided only as far as balance needs.
    constexpr int64_t kTasksPerThread = 8;
    constexpr int64_t kFewestTokens = 32;
    const int64_t parts =
        std::max(ceil_div(op.x.rows, kTaskTokens),
                 std::min(kTasksPerThread * threads / strips_, op.x.rows / kFewestTokens));
    task_tokens_ = round_up(ceil_div(op.x.rows, parts), product_.kernel.batch);
  }

  int64_t tasks() const { return strips_ * ceil_div(op_.x.rows, task_tokens_); }

  void compute(int64_t task) const {
    const int64_t token = task / strips_ * task_tokens_;
    const int64_t row = task % strips_ * kStripWidth;
    const Extent extent = {token, std::min(task_tokens_, op_.x.rows - token),
                           std::min(kStripWidth, outputs_ - row)};
    const int64_t column = segment_.first_row + row;

    product_.clear(extent, buffers_.sums);
    const Strip sums = multiply(extent, row, buffers_.sums);
    if (op_.swiglu) {
      sums.apply_activation(op_.activation,
                            multiply(extent, outputs_ + row, buffers_.sums + kStripWidth));
    }
    if (op_.gate) sums.scale_and_shift(op_.gate, column, {}, 0);
    sums.write(op_.y, op_.residual, column);
  }

 private:
  Strip multiply(const Extent& extent, int64_t row, float* memory) const {
    return product_.multiply(extent, row, memory, op_.bias, segment_.first_row + row);
  }

  const Linear& op_;
  const MatrixSegment& segment_;
  StripProduct product_;
  const Buffers& buffers_;
  int64_t outputs_;
  int64_t strips_;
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
