#include "backends/cuda/route.h"

#include "backends/cuda/matmul.h"
#include "ops/op.h"

namespace packdot::cuda {

RouterArgs router_args_of(const Route& op, const Norm& rounded_norm) {
  check_tokens("route", std::max(op.x.rows, op.x.cols));
  return {.x = rows_of(op.x),
          .norm = rows_of(op.norm.weight),
          .weights = rows_of(op.weights),
          .tokens = static_cast<int>(op.x.rows),
          .cols = static_cast<int>(op.x.cols),
          .rounded_norm = rows_of(rounded_norm.weight)};
}

Router launch_router(Launcher& launcher, const Route& op, const Rows& rounded,
                     const Norm& rounded_norm) {
  constexpr int kMostNarrowTokens = 64;
  RouterArgs args = router_args_of(op, rounded_norm);
  const size_t index = args.plain() && args.tokens > kMostNarrowTokens ? 1 : 0;
  const RouterShape& shape = kRouterShapes[index];
  const int64_t jobs =
      ceil_div(op.weights.rows, shape.experts) * ceil_div(args.tokens, shape.tokens);
  const int64_t at_once = int64_t{index == 0 ? 2 : 1} * launcher.gpu().multiprocessors();
  const int64_t splits = std::min({std::max<int64_t>(at_once / jobs, 1),
                                   ceil_div(args.cols, RouterShape::kWarps * RouterShape::kChunk),
                                   int64_t{LogitParts::kMostSplits}});
  args.logits = {.experts = static_cast<int>(op.weights.rows), .splits = static_cast<int>(splits)};
  args.logits.data = launcher.take_workspace<float>(args.tokens * splits * args.logits.pitch());
  args.rounded = rounded;
  launcher.launch(router_kernel(index, args.plain()),
                  {jobs * splits, RouterShape::kWarps * kWarp, shape.shared_bytes()}, args);
  return {.logits = args.logits,
          .bias = rows_of(op.bias),
          .choice_bias = rows_of(op.choice_bias),
          .expert_scales = op.expert_scales.row<float>(0),
          .norm_cols = op.norm.weight ? args.cols : 0,
          .eps = op.norm.eps,
          .scoring = op.scoring,
          .normalize = op.normalize,
          .scale = op.scale,
          .routed = static_cast<int>(routed_experts(op)),
          .chosen = static_cast<int>(chosen_experts(op))};
}

void launch_choose(Launcher& launcher, const Route& op, const Router& router, float* norm_factors) {
  constexpr int kWarps = ChooseArgs::kWarps;
  const Choices choices = choices_of(op, router.logits.experts);
  const Gpu& gpu = launcher.gpu();
  const int64_t blocks = ceil_div(op.x.rows, kWarps);
  // Small blocks would otherwise pile up on the few multiprocessors that the router leaves free.
  launcher.launch(choose_kernel(),
                  {.blocks = blocks,
                   .threads = kWarps * kWarp,
                   .shared_bytes = kWarps * router.scratch_bytes(),
                   .spread = gpu.hopper() && blocks <= gpu.multiprocessors()},
                  {router, choices, static_cast<int>(op.x.rows), norm_factors});
}

void encode(Launcher& launcher, const Route& op) {
  launch_choose(launcher, op, launch_router(launcher, op));
}

}  // namespace packdot::cuda
