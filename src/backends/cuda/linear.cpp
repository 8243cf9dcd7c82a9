#include "backends/cuda/kernels/linear.h"

#include <optional>

#include "backends/cuda/hopper/linear.h"
#include "backends/cuda/kernels/shards.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/norm.h"
#include "backends/cuda/repack.h"
#include "ops/features.h"
#include "ops/operands.h"

namespace packdot::cuda {
namespace {

enum class Path : uint8_t { Matvec, Gemm, Matmul };

/// With these, matvec can take x as it is.
constexpr Features kRawMatvecAccepts = {Feature::Norm, Feature::Bias, Feature::SwiGlu,
                                        Feature::Gate, Feature::Residual};

struct Method {
  Path path;
  std::optional<Operand> operand;  ///< none if the kernel normalises and rounds x itself
};

Method method_of(const Gpu& gpu, const Linear& op, const MatrixSegment& segment) {
  const SchemeId id = segment.layout.scheme;
  // Scales for every 32 weights would cost the integer tensor cores all their lead, so 4-bit
  // weights meet int8 activations in bf16.
  const auto or_int8 = [&](Operand own) {
    return op.activations == Activations::Int8Rows ? Operand::Int8 : own;
  };
  const Operand operand = or_int8(operand_of(id));
  if (suits_matvec(gpu, id, tiled(segment), static_cast<int>(op.x.rows))) {
    const auto plain = [](const Rows& rows) { return rows.type == DType::F32 && rows.aligned(); };
    const bool raw = op.x.rows <= MatvecPlan::kRawTokens && operand == Operand::Bf16 &&
                     accepts(kRawMatvecAccepts, op) && plain(rows_of(op.x)) &&
                     plain(rows_of(op.norm.weight));
    return {Path::Matvec, raw ? std::nullopt : std::optional(operand)};
  }
  if (suits_gemm(gpu, id, tiled(segment))) return {Path::Gemm, or_int8(gemm_operand_of(id))};
  return {Path::Matmul, operand};
}

/// Whether both prepare the same tokens and nothing else, as do the halves of a layer that was
/// split.
bool prepare_alike(const Gpu& gpu, const Linear& a, const Linear& b) {
  const auto operand = [&](const Linear& op) {
    return method_of(gpu, op, op.weights.data().segments.front()).operand;
  };
  return same_view(a.x, b.x) && same_view(a.norm.weight, b.norm.weight) &&
         a.norm.eps == b.norm.eps && same_view(a.modulation.scale, b.modulation.scale) &&
         same_view(a.modulation.shift, b.modulation.shift) &&
         a.modulation.eps == b.modulation.eps && a.rotation == b.rotation &&
         same_view(a.signs, b.signs) && a.activations == b.activations && a.weights.uniform() &&
         b.weights.uniform() && operand(a) == operand(b);
}

Prepared prepare(Launcher& launcher, const Linear& op, Operand operand) {
  const bool modulated = static_cast<bool>(op.modulation.scale);
  const NormArgs args = {.x = rows_of(op.x),
                         .rows = op.x.rows,
                         .length = op.x.cols,
                         .weight = rows_of(modulated ? op.modulation.scale : op.norm.weight),
                         .shift = rows_of(op.modulation.shift),
                         .eps = modulated ? op.modulation.eps : op.norm.eps,
                         .rotation = op.rotation,
                         .signs = rows_of(op.signs),
                         .rounds_groups = op.activations == Activations::Int8Groups,
                         .operand = operand};
  const Linear* previous = std::get_if<Linear>(launcher.previous());
  return prepare_tokens(launcher, args, previous && prepare_alike(launcher.gpu(), *previous, op));
}

Epilogue epilogue_of(const Linear& op, const MatrixSegment& segment, const float* token_scales) {
  const auto own = [&](const Tensor& tensor) {
    return tensor ? tensor.slice_cols(segment.first_row, tensor.cols - segment.first_row) : tensor;
  };
  return adding({.token_scales = token_scales,
                 .bias = rows_of(own(op.bias)),
                 .gate = rows_of(own(op.gate)),
                 .swiglu = op.swiglu,
                 .activation = op.activation},
                own(op.residual), own(op.y));
}

}  // namespace

void encode(Launcher& launcher, const Linear& op) {
  check_tokens("linear", op.x.rows);
  const std::vector<MatrixSegment>& segments = op.weights.data().segments;
  const auto method_at = [&](size_t i) { return method_of(launcher.gpu(), op, segments[i]); };
  // No kernel may come between two that run together.
  const auto follows = [&](size_t i) {
    if (i == 0 || i == segments.size()) return false;
    const Method before = method_at(i - 1);
    const Method own = method_at(i);
    return before.path != Path::Matmul && own.path != Path::Matmul && before.operand == own.operand;
  };
  std::optional<Prepared> prepared;
  for (size_t i = 0; i < segments.size(); ++i) {
    const SchemeId id = segments[i].layout.scheme;
    const auto [path, operand] = method_at(i);
    if (operand && (!prepared || prepared->operand != operand))
      prepared = prepare(launcher, op, *operand);
    const MatmulArgs args = {tiled(segments[i]), operand ? prepared->x : rows_of(op.x),
                             static_cast<int>(op.x.rows),
                             epilogue_of(op, segments[i], operand ? prepared->scales : nullptr)};
    const Turn turn = follows(i) ? Turn::Follows : follows(i + 1) ? Turn::Leads : Turn::Alone;
    switch (path) {
      case Path::Matvec: launch_matvec(launcher, id, args, turn, operand ? Norm{} : op.norm); break;
      case Path::Gemm: launch_gemm(launcher, id, args, turn); break;
      case Path::Matmul: launch_matmul(launcher, id, args); break;
    }
  }
}

void encode(Launcher& launcher, const Embed& op) {
  const MatrixSegment& segment = op.table.data().segments.front();
  const int64_t threads = op.y.rows * ceil_div(op.y.cols, kSlab) * 4;
  const Rows rows =
      op.rotation == 0
          ? rows_of(op.y)
          : Rows{launcher.take_workspace<std::byte>(op.y.rows * op.y.cols * 4), op.y.cols * 4};
  launcher.launch(kernels_of<SchemeKernels>(segment.layout.scheme).embed,
                  {ceil_div(threads, kEmbedThreads), kEmbedThreads},
                  {tiled(segment), op.ids.row<int32_t>(0), op.y.rows, rows});
  if (op.rotation == 0) return;
  launch_norm(launcher, {.x = rows,
                         .rows = op.y.rows,
                         .length = op.y.cols,
                         .rotation = op.rotation,
                         .last_signs = rows_of(op.signs),
                         .y = rows_of(op.y),
                         .padded_length = op.y.cols});
}

}  // namespace packdot::cuda
