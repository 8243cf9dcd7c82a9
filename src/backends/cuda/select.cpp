#include "backends/cuda/kernels/select.h"

#include "backends/cuda/kernels/sample.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/layout.h"
#include "core/check.h"

namespace packdot::cuda {
namespace {

/// Follows `round` with one on `count` entries. Returns the entries of the next, or 0 after the
/// last.
int64_t advance(Launcher& launcher, SelectRound& round, int64_t lists, int64_t count, int chunk,
                int64_t winners) {
  const int64_t chunks = std::max<int64_t>(ceil_div(count, chunk), 1);
  const int64_t next = chunks > 1 ? chunks * winners : 0;
  round = {static_cast<int>(count), static_cast<int>(chunks), round.to,
           next > 0 ? launcher.take_workspace<Contender>(lists * next) : nullptr};
  return next;
}

template <class Args>
void launch_rounds(Launcher& launcher, const Kernel<Args>& kernel, Args args, int64_t lists,
                   int64_t count, int64_t winners) {
  do {
    const int64_t runs =
        std::clamp<int64_t>(ceil_div(count, SelectRound::kRun), 1, SelectRound::kMostThreads);
    count = advance(launcher, args.round, lists, count, SelectRound::kChunk, winners);
    launcher.launch(kernel, {lists * args.round.chunks, static_cast<int>(round_up(runs, kWarp))},
                    args);
  } while (count > 0);
}

}  // namespace

void encode(Launcher& launcher, const Argmax& op) {
  launch_rounds(launcher, argmax_kernel(),
                {.x = rows_of(op.x), .indices = op.indices.row<int32_t>(0), .finite = op.finite},
                op.x.rows, op.x.cols, 1);
}

void encode(Launcher& launcher, const Sample& op) {
  const int64_t stride = round_up(op.x.cols, 4);
  const Gpu& gpu = launcher.gpu();
  int team = 1;
  while (gpu.hopper() && 2 * team <= kMostClusterBlocks &&
         op.x.cols > 4 * team * SampleArgs::kThreads &&
         op.x.rows <= gpu.resident_clusters(2 * team, 1)) {
    team *= 2;
  }
  launcher.launch(
      sample_kernel(), {op.x.rows * team, SampleArgs::kThreads, 0, team},
      {.x = rows_of(op.x),
       .cols = static_cast<int>(op.x.cols),
       .settings = rows_of(op.settings),
       .biases = rows_of(op.biases),
       .bias_count = op.biases.rows,
       .masks = rows_of(op.masks),
       .mask_count = op.masks.rows,
       .changed = launcher.take_workspace<float>(op.biases || op.masks ? op.x.rows * stride : 0),
       .changed_stride = stride,
       .tokens = op.tokens.row<int32_t>(0),
       .logprobs = rows_of(op.logprobs),
       .alternatives = rows_of(op.alternatives),
       .most_alternatives = static_cast<int>(std::min(op.logprobs.cols - 1, op.x.cols))});
}

void encode(Launcher& launcher, const TopBlocks& op) {
  constexpr int kChunk = SelectRound::kChunk;
  const int64_t blocks = op.scores.rows / op.heads;
  const int64_t k = op.y.cols / op.heads;
  check(blocks <= kChunk || k <= kChunk / 2,
        "top_blocks: of more than {} blocks, cuda lists at most {}, not {}", kChunk, kChunk / 2, k);
  TopArgs args = {.scores = rows_of(op.scores),
                  .tokens = static_cast<int>(op.scores.cols),
                  .blocks = static_cast<int>(blocks),
                  .valid = reinterpret_cast<const int32_t*>(rows_of(op.valid).data),
                  .force_begin = op.force_begin,
                  .force_end = op.force_end,
                  .k = static_cast<int>(k),
                  .y = rows_of(op.y)};
  const int64_t lists = op.heads * op.scores.cols;
  if (k > FewRound::kMostWinners)
    return launch_rounds(launcher, top_kernel(), args, lists, blocks, k);
  const int64_t left = advance(launcher, args.round, lists, blocks, FewRound::kChunk, k);
  const int64_t tiles = op.heads * ceil_div(op.scores.cols, FewRound::kTokens);
  launcher.launch(top_few_kernel(), {tiles * args.round.chunks, FewRound::kTokens * kWarp}, args);
  if (left > 0) launch_rounds(launcher, top_kernel(), args, lists, left, k);
}

}  // namespace packdot::cuda
