#include "backends/cuda/kernels/linear.h"

#include <optional>

#include "backends/cuda/fetch.h"
#include "backends/cuda/fold.h"
#include "backends/cuda/hopper/folded_gemm.h"
#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/kernels/shards.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/linear.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/matvec.h"
#include "backends/cuda/norm.h"
#include "backends/cuda/repack.h"
#include "ops/features.h"
#include "ops/operands.h"

namespace packdot::cuda {
namespace {

enum class Path : uint8_t { Matvec, Gemm, FoldedGemm, Matmul };

/// With these, matvec can take x as it is.
constexpr Features kRawMatvecAccepts = {Feature::Norm, Feature::Bias, Feature::SwiGlu,
                                        Feature::Gate, Feature::Residual};

struct Method {
  Path path;
  std::optional<Operand> operand;  ///< none if the kernel normalises and rounds x itself
};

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

/// Without its activations.
MatmulArgs product_of(const Linear& op, const MatrixSegment& segment) {
  return {tiled(segment), {}, static_cast<int>(op.x.rows), epilogue_of(op, segment, nullptr)};
}

bool suits_bytes(const Gpu& gpu, const MatmulArgs& product) {
  const auto& preferred = gpu.preferred_shape();
  if (gpu.hopper()) return suits_folded_gemm(gpu, product);
  // So that a batch of answers rounds as one does.
  constexpr int kLeastTokens = 17;
  return preferred ? preferred->index == PreferredShape::kFolded : product.tokens >= kLeastTokens;
}

/// For matmul, in microseconds.
double gain_of_bytes(const Gpu& gpu, SchemeId id, const MatmulArgs& product) {
  return estimate_matmul(gpu, id, product, false) - estimate_matmul(gpu, id, product, true);
}

bool allows_folding(const Gpu& gpu, const Linear& op, const MatrixSegment& segment) {
  if (gpu.int8_use() == Int8Use::Never || tiled_weights(segment).fold_factors() == nullptr)
    return false;
  if (op.activations != Activations::Int8Allowed) return op.activations == Activations::Int8Rows;
  return gpu.int8_use() == Int8Use::WhereFaster || rounds_less_than_cpu(segment.layout.scheme);
}

/// The segments decide together, since they share their activations.
bool gains_by_folding(const Gpu& gpu, const Linear& op) {
  double gain = 0;  // in microseconds
  for (const MatrixSegment& segment : op.weights.data().segments) {
    const SchemeId id = segment.layout.scheme;
    const MatmulArgs product = product_of(op, segment);
    if (!allows_folding(gpu, op, segment) || !suits_bytes(gpu, product)) return false;
    gain += gpu.hopper() ? estimate_gemm(gpu, id, product) - estimate_folded_gemm(gpu, id, product)
                         : gain_of_bytes(gpu, id, product);
  }
  // Otherwise the product would take bf16 as it is.
  const bool extra_pass = op.x.type == DType::BF16 && !op.norm.weight && !op.modulation.scale &&
                          op.rotation == 0 && op.activations != Activations::Int8Rows;
  const double cost = extra_pass ? 2.5 + 1.2e-6 * static_cast<double>(op.x.rows * op.x.cols) : 0;
  return gpu.preferred_shape() || gain > cost;
}

Method method_of(const Gpu& gpu, const Linear& op, const MatrixSegment& segment) {
  const SchemeId id = segment.layout.scheme;
  // Unless they are folded, 4-bit weights meet int8 activations in bf16.
  const auto or_int8 = [&](Operand own) {
    return op.activations == Activations::Int8Rows ? Operand::Int8 : own;
  };
  const Operand operand = or_int8(operand_of(id));
  if (suits_matvec(gpu, id, tiled(segment), static_cast<int>(op.x.rows))) {
    const auto plain = [](const Rows& rows) { return rows.type == DType::F32 && rows.aligned(); };
    const bool raw = op.x.rows <= MatvecArgs::kRawTokens && operand == Operand::Bf16 &&
                     accepts(kRawMatvecAccepts, op) && plain(rows_of(op.x)) &&
                     plain(rows_of(op.norm.weight));
    return {Path::Matvec, raw ? std::nullopt : std::optional(operand)};
  }
  if (gains_by_folding(gpu, op))
    return {gpu.hopper() ? Path::FoldedGemm : Path::Matmul, Operand::ByteGroups};
  if (suits_gemm(gpu, id, tiled(segment))) return {Path::Gemm, or_int8(gemm_operand_of(id))};
  const MatmulArgs product = product_of(op, segment);
  const bool bytes = id == SchemeId::W8A8 && !gpu.hopper() && op.x.cols <= kMostInt8Cols &&
                     suits_bytes(gpu, product) &&
                     (gpu.preferred_shape() || gain_of_bytes(gpu, id, product) > 0);
  return {Path::Matmul, bytes ? Operand::Bytes : operand};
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

/// Whether two such halves may run side by side, so that the second fills the first's last wave.
bool run_together(const Gpu& gpu, const Linear* a, const Linear* b) {
  const auto suits = [&](const Linear* op) {
    return op != nullptr && !op->residual && !op->bias && !op->gate && !is_fetched(op->weights) &&
           method_of(gpu, *op, op->weights.data().segments.front()).path == Path::Gemm;
  };
  return suits(a) && suits(b) && prepare_alike(gpu, *a, *b) && !overlap(a->y, b->y);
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
                         .rounds_row = op.activations == Activations::Int8Rows,
                         .operand = operand};
  const Linear* previous = std::get_if<Linear>(launcher.previous());
  return prepare_tokens(launcher, args, previous && prepare_alike(launcher.gpu(), *previous, op));
}

/// Those of a Linear that follows at once, or after an adapter or attention, which read little.
const MatrixSegment* next_weights(const Launcher& launcher) {
  std::span<const Op> ops = launcher.following();
  if (!ops.empty() && std::holds_alternative<AddLora>(ops.front())) ops = ops.subspan(1);
  if (!ops.empty() && std::holds_alternative<Attention>(ops.front())) ops = ops.subspan(1);
  const Linear* next = ops.empty() ? nullptr : std::get_if<Linear>(&ops.front());
  return next != nullptr ? &next->weights.data().segments.front() : nullptr;
}

}  // namespace

bool leads_lora(const Gpu& gpu, const Linear* linear, const AddLora* lora) {
  if (linear == nullptr || lora == nullptr || !same_view(linear->y, lora->product)) return false;
  // A short product would be over before the later launch has paid.
  constexpr int64_t kLeastWeights = 20 << 20;
  return linear->weights.rows() * linear->weights.cols() >= kLeastWeights &&
         !overlap(linear->y, lora->x) && !overlap(linear->y, lora->norm.weight) &&
         method_of(gpu, *linear, linear->weights.data().segments.back()).path != Path::Matmul;
}

void encode(Launcher& launcher, const Linear& op) {
  check_tokens("linear", op.x.rows);
  const std::vector<MatrixSegment>& segments = op.weights.data().segments;
  const auto method_at = [&](size_t i) { return method_of(launcher.gpu(), op, segments[i]); };
  // No kernel may come between two that run together.
  const auto follows = [&](size_t i) {
    if (i == 0) return run_together(launcher.gpu(), std::get_if<Linear>(launcher.previous()), &op);
    if (i == segments.size()) {
      const std::span<const Op> next = launcher.following();
      return !next.empty() &&
             (run_together(launcher.gpu(), &op, std::get_if<Linear>(next.data())) ||
              leads_lora(launcher.gpu(), &op, std::get_if<AddLora>(next.data())));
    }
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
    const bool scales_tokens = operand && operand != Operand::ByteGroups;
    const MatmulArgs args = {
        .weights = tiled(segments[i]),
        .x = operand ? prepared->x : rows_of(op.x),
        .tokens = static_cast<int>(op.x.rows),
        .epilogue = epilogue_of(op, segments[i], scales_tokens ? prepared->scales : nullptr),
        .group_scales = operand ? prepared->scales : nullptr,
        .fold_factors = tiled_weights(segments[i]).fold_factors()};
    const Turn turn = follows(i) ? Turn::Follows : follows(i + 1) ? Turn::Leads : Turn::Alone;
    switch (path) {
      case Path::Matvec:
        launch_matvec(launcher, id, args, turn, operand ? Norm{} : op.norm,
                      i + 1 < segments.size() ? &segments[i + 1] : next_weights(launcher));
        break;
      case Path::Gemm: launch_gemm(launcher, id, args, turn); break;
      case Path::FoldedGemm: launch_folded_gemm(launcher, id, args, turn); break;
      case Path::Matmul: launch_matmul(launcher, id, args, is_in_bytes(prepared->operand)); break;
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
