#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/kernels/hopper/transposed_gemm.h"
#include "backends/cuda/kernels/shards.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/norm.h"
#include "backends/cuda/repack.h"
#include "core/check.h"

namespace packdot::cuda {
namespace {

/// Puts TransposedArgs::x in the workspace, unless x will do.
Prepared align_halves(Launcher& launcher, const TransposedArgs& product, SchemeId id, Rows x) {
  const TiledMatrix& w = product.weights;
  const bool f16 = operand_of(id) == Operand::ScaledF16;
  const Operand operand = f16 ? Operand::ScaledF16 : Operand::Bf16;
  if (!f16 && x.type == DType::BF16 && x.aligned() && w.rows % kTileRows == 0 &&
      w.row_scales == nullptr) {
    return {operand, x, nullptr};
  }
  const int64_t pitch = int64_t{product.half_width()} * 2 * 2;
  const Rows y = {launcher.take_workspace<std::byte>(product.tokens * pitch), pitch,
                  f16 ? DType::F16 : DType::BF16};
  float* const scales = f16 ? launcher.take_workspace<float>(product.tokens) : nullptr;
  launcher.launch(align_halves_kernel(), {product.tokens, kTransposedPassThreads},
                  {w, x, y, scales});
  return {operand, y, scales};
}

/// Divides the rows until the jobs fill one wave of `blocks`.
int count_splits(const TransposedArgs& product, const TransposedShape& shape, int blocks) {
  // A shorter job would not pay for writing and adding its sums.
  constexpr int kLeastTiles = 32;
  constexpr int kMostSplits = 16;
  const int64_t most = std::min<int64_t>(blocks / TransposedJobs(product, shape).count(),
                                         product.weights.tile_count() / kLeastTiles);
  return static_cast<int>(std::clamp<int64_t>(most, 1, kMostSplits));
}

void launch_transposed_gemm(Launcher& launcher, SchemeId id, const TransposedArgs& product,
                            int blocks) {
  constexpr TransposedShape kShape = TransposedGemmPlan::kShape;
  TransposedGemmArgs args = {.product = product};
  for (int half = 0; half < 2 && !launcher.dry(); ++half) {
    args.x[half] = tensor_map({product.x.data + int64_t{half} * product.half_width() * 2,
                               product.x.pitch,
                               2,
                               {product.half_width(), product.tokens},
                               {TransposedGemmPlan::kRows, kShape.tokens / kShape.cluster},
                               true});
  }
  launcher.launch(kernels_of<TransposedGemmKernels>(id).gemm,
                  {.blocks = std::min<int64_t>(TransposedJobs(product, kShape).count(), blocks),
                   .threads = TransposedGemmPlan::kThreads,
                   .shared_bytes = TransposedGemmPlan(id).shared_bytes(),
                   .cluster = kShape.cluster},
                  args);
}

void launch_transposed_matmul(Launcher& launcher, SchemeId id, const TransposedArgs& product) {
  const TransposedMatmulPlan plan(scheme_of(id));
  launcher.launch(kernels_of<TransposedKernels>(id).matmul,
                  {TransposedJobs(product, plan.shape).count(), TransposedMatmulPlan::kThreads,
                   plan.shared_bytes()},
                  product);
}

}  // namespace

void encode(Launcher& launcher, const TransposedLinear& op) {
  check_tokens("transposed_linear", op.x.rows);
  const Gpu& gpu = launcher.gpu();
  const MatrixSegment& segment = op.weights.data().segments.front();
  check(tiled_weights(segment).fetch() == nullptr,
        "transposed_linear: weights must lie on the device, and not be streamed");
  const SchemeId id = segment.layout.scheme;
  TransposedArgs product = {
      .weights = tiled(segment), .tokens = static_cast<int>(op.x.rows), .y = rows_of(op.y)};
  const Prepared prepared = align_halves(launcher, product, id, rows_of(op.x));
  product.x = prepared.x;

  const bool hopper = gpu.hopper() && TransposedGemmPlan(id).fits();
  const TransposedShape shape =
      hopper ? TransposedGemmPlan::kShape : TransposedMatmulPlan(scheme_of(id)).shape;
  const int blocks = hopper ? shape.cluster * gpu.resident_clusters(shape.cluster, 1)
                            : TransposedMatmulPlan::kResident * gpu.multiprocessors();
  product.splits = count_splits(product, shape, blocks);

  const bool direct = product.splits == 1 && prepared.operand == Operand::Bf16 &&
                      product.y.aligned() && op.y.cols % 2 == 0;
  if (!direct) {
    const int64_t pitch = round_up(op.y.cols, AddSplitsArgs::kRun) * size_of(DType::F32);
    product.y = {launcher.take_workspace<std::byte>(product.splits * op.y.rows * pitch), pitch};
  }
  hopper ? launch_transposed_gemm(launcher, id, product, blocks)
         : launch_transposed_matmul(launcher, id, product);
  launcher.detail("{}, {} splits", scheme_of(id).name, product.splits);
  if (direct) return;

  const AddSplitsArgs sum = {.sums = product.y,
                             .splits = product.splits,
                             .tokens = product.tokens,
                             .cols = product.weights.cols,
                             .scales = prepared.scales,
                             .y = rows_of(op.y)};
  launcher.launch(
      add_splits_kernel(),
      {ceil_div(op.y.rows * sum.runs(), kTransposedPassThreads), kTransposedPassThreads}, sum);
}

}  // namespace packdot::cuda
