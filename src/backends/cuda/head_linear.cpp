#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/shards.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/norm.h"
#include "backends/cuda/repack.h"
#include "core/check.h"

namespace packdot::cuda {

void encode(Launcher& launcher, const HeadLinear& op) {
  using Args = HeadMatvecArgs;
  check_tokens("head_linear", op.x.rows);
  const MatrixSegment& segment = op.weights.data().segments.front();
  const SchemeId id = segment.layout.scheme;
  const StreamPlan plan(scheme_of(id));
  const TiledMatrix weights = tiled(segment);
  const int pitch = plan.token_pitch(weights.cols);
  const int64_t shared_bytes =
      int64_t{Args::kTokens} * pitch + int64_t{Args::kWarps} * plan.ring_bytes();
  check(shared_bytes <= launcher.gpu().most_shared_bytes(),
        "head_linear: heads of {} columns are too wide for this GPU", weights.cols);

  const Prepared x = prepare_tokens(
      launcher,
      {.x = rows_of(op.x), .rows = op.x.rows, .length = op.x.cols, .operand = operand_of(id)});
  const int heads = op.weights.experts();
  const Args args = {weights,       heads, static_cast<int>(op.x.rows / heads), x.x, x.scales,
                     rows_of(op.y), pitch};
  launcher.launch(kernels_of<SchemeKernels>(id).head_matvec,
                  {ceil_div(args.tokens, Args::kTokens) * heads * args.head_blocks(),
                   Args::kWarps * kWarp, static_cast<int>(shared_bytes)},
                  args);
  launcher.detail("{}", scheme_of(id).name);
}

}  // namespace packdot::cuda
