#include "backends/cuda/kernels/linear.h"

#include <limits>
#include <optional>

#include "backends/cuda/encoder.h"
#include "backends/cuda/hopper/linear.h"
#include "backends/cuda/kernels/elementwise.h"
#include "backends/cuda/kernels/shards.h"
#include "backends/cuda/repack.h"
#include "core/check.h"
#include "ops/operands.h"

namespace packdot::cuda {
namespace {

int64_t count_blocks(const BlockShape& shape, const TiledMatrix& weights, int tokens) {
  return ceil_div(weights.tile_count(), shape.tiles()) * ceil_div(tokens, shape.tokens);
}

constexpr bool every_product_has_a_shape(int shared_bytes) {
  return std::ranges::all_of(kSchemes, [&](const Scheme& scheme) {
    return std::ranges::any_of(kBlockShapes, [&](const BlockShape& shape) {
      return Pipeline(scheme, shape).shared_bytes(shape.tokens) <= shared_bytes;
    });
  });
}
static_assert(every_product_has_a_shape(99 * 1024), "sm_86 and sm_89 have no more shared memory");

/// The shape with the least estimated time on the busiest multiprocessor.
size_t choose_shape(const Gpu& gpu, const Scheme& scheme, const TiledMatrix& weights, int tokens) {
  // A multiprocessor's cycles for 16 columns, fitted to Q4_K on an H100: to fetch and decode a
  // tile, to multiply it by 8 tokens, and to fetch a token's activations.
  constexpr double kDecode = 10.5;
  constexpr double kMultiply = 1.8;
  constexpr double kFetch = 1.0;
  size_t best = 0;
  double least = std::numeric_limits<double>::infinity();
  for (size_t index = 0; index < kBlockShapes.size(); ++index) {
    const BlockShape& shape = kBlockShapes[index];
    if (Pipeline(scheme, shape).shared_bytes(tokens) > gpu.most_shared_bytes()) continue;
    if (gpu.preferred_shape() && gpu.preferred_shape()->index == index) return index;
    const double block = shape.tiles() * (kDecode + kMultiply * shape.tokens / 8) +
                         kFetch * std::min(tokens, shape.tokens);
    const int64_t waves = ceil_div(count_blocks(shape, weights, tokens), gpu.multiprocessors());
    if (const double time = block * static_cast<double>(waves); time < least) {
      least = time;
      best = index;
    }
  }
  return best;
}

void launch_matmul(Encoder& encoder, SchemeId id, const MatmulArgs& args) {
  const size_t index = choose_shape(encoder.gpu(), scheme_of(id), args.weights, args.tokens);
  const BlockShape& shape = kBlockShapes[index];
  encoder.launch(kernels_of<SchemeKernels>(id).matmul[index],
                 {count_blocks(shape, args.weights, args.tokens), shape.threads(),
                  Pipeline(scheme_of(id), shape).shared_bytes(args.tokens)},
                 args);
  encoder.detail("{}, {} rows x {} tokens", scheme_of(id).name, shape.rows(), shape.tokens);
}

/// Activations as a product reads them.
struct Prepared {
  Operand operand;
  Rows x;
  const float* scales;
};

Prepared prepare(Encoder& encoder, const Linear& op, Operand operand) {
  const Rows x = rows_of(op.x);
  const bool scaled = operand != Operand::Bf16;
  if (!scaled && !op.norm.weight && x.type == DType::BF16 && x.aligned() && op.x.cols % 8 == 0) {
    return {operand, x, nullptr};
  }
  const int64_t padded = round_up(op.x.cols, NormArgs::kRun);
  const int64_t pitch = padded * (operand == Operand::Bytes ? 1 : 2);
  const NormArgs args{.x = x,
                      .y = {.data = encoder.take_workspace<std::byte>(op.x.rows * pitch),
                            .pitch = pitch,
                            .type = operand == Operand::ScaledF16 ? DType::F16 : DType::BF16},
                      .length = op.x.cols,
                      .padded_length = padded,
                      .vectors_per_row = 1,
                      .weight = rows_of(op.norm.weight),
                      .eps = op.norm.eps,
                      .scales = scaled ? encoder.take_workspace<float>(op.x.rows) : nullptr,
                      .operand = operand};
  encoder.launch(norm_kernel(), {op.x.rows, args.threads()}, args);
  return {operand, args.y, args.scales};
}

enum class Path : uint8_t { Matvec, Gemm, Matmul };

struct Route {
  Path path;
  std::optional<Operand> operand;  ///< none if the kernel normalises and rounds x itself
};

Route route_of(const Gpu& gpu, const Linear& op, const MatrixSegment& segment) {
  const SchemeId id = segment.layout.scheme;
  if (suits_matvec(gpu, id, tiled(segment), static_cast<int>(op.x.rows))) {
    const auto plain = [](const Rows& rows) { return rows.type == DType::F32 && rows.aligned(); };
    const bool raw = op.x.rows <= MatvecPlan::kRawTokens && operand_of(id) == Operand::Bf16 &&
                     plain(rows_of(op.x)) && plain(rows_of(op.norm.weight));
    return {Path::Matvec, raw ? std::nullopt : std::optional(operand_of(id))};
  }
  if (suits_gemm(gpu, id, tiled(segment))) return {Path::Gemm, gemm_operand_of(id)};
  return {Path::Matmul, operand_of(id)};
}

Epilogue epilogue_of(const Linear& op, const MatrixSegment& segment, const float* token_scales) {
  const auto own = [&](const Tensor& tensor) {
    return rows_of(tensor ? tensor.slice_cols(segment.first_row, tensor.cols - segment.first_row)
                          : tensor);
  };
  const bool adds = op.y.type == DType::F32 && same_view(op.residual, op.y);
  return {token_scales, own(op.bias), own(op.gate), adds ? Rows{} : own(op.residual),
          own(op.y),    op.swiglu,    adds};
}

}  // namespace

void encode(Encoder& encoder, const Linear& op) {
  constexpr int64_t kMostTokens = int64_t{1} << 30;
  check(op.x.rows <= kMostTokens, "linear: {} rows exceed the limit of {} on cuda", op.x.rows,
        kMostTokens);
  if (op.modulation.scale || op.rotation > 0) refuse("linear with a modulation or a rotation");
  if (op.activations == Activations::Int8Groups || op.activations == Activations::Int8Rows) {
    refuse("linear with 4-bit weights and int8 activations");
  }
  const std::vector<MatrixSegment>& segments = op.weights.data().segments;
  const auto route_at = [&](size_t i) { return route_of(encoder.gpu(), op, segments[i]); };
  // No kernel may come between two that run together.
  const auto follows = [&](size_t i) {
    if (i == 0 || i == segments.size()) return false;
    const Route before = route_at(i - 1);
    const Route own = route_at(i);
    return before.path != Path::Matmul && own.path != Path::Matmul && before.operand == own.operand;
  };
  std::optional<Prepared> prepared;
  for (size_t i = 0; i < segments.size(); ++i) {
    const SchemeId id = segments[i].layout.scheme;
    const auto [path, operand] = route_at(i);
    if (operand && (!prepared || prepared->operand != operand))
      prepared = prepare(encoder, op, *operand);
    const MatmulArgs args = {tiled(segments[i]), operand ? prepared->x : rows_of(op.x),
                             static_cast<int>(op.x.rows),
                             epilogue_of(op, segments[i], operand ? prepared->scales : nullptr)};
    const Turn turn = follows(i) ? Turn::Follows : follows(i + 1) ? Turn::Leads : Turn::Alone;
    switch (path) {
      case Path::Matvec: launch_matvec(encoder, id, args, turn, operand ? Norm{} : op.norm); break;
      case Path::Gemm: launch_gemm(encoder, id, args, turn); break;
      case Path::Matmul: launch_matmul(encoder, id, args); break;
    }
  }
}

void encode(Encoder& encoder, const Embed& op) {
  const MatrixSegment& segment = op.table.data().segments.front();
  const int64_t threads = op.y.rows * ceil_div(op.y.cols, kSlab) * 4;
  encoder.launch(kernels_of<SchemeKernels>(segment.layout.scheme).embed,
                 {ceil_div(threads, kEmbedThreads), kEmbedThreads},
                 {tiled(segment), op.ids.row<int32_t>(0), op.y.rows, rows_of(op.y)});
}

}  // namespace packdot::cuda
