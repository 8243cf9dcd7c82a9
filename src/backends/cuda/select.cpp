#include "backends/cuda/kernels/select.h"

#include "backends/cuda/encoder.h"
#include "backends/cuda/layout.h"
#include "core/check.h"

namespace packdot::cuda {
namespace {

template <class Args>
void launch_rounds(Encoder& encoder, const Kernel<Args>& kernel, Args args, int64_t lists,
                   int64_t count, int64_t winners) {
  for (int64_t chunks = 0; chunks != 1; count = chunks * winners) {
    chunks = std::max<int64_t>(ceil_div(count, SelectRound::kChunk), 1);
    args.round = {
        static_cast<int>(count), static_cast<int>(chunks), args.round.to,
        chunks > 1 ? encoder.take_workspace<Contender>(lists * chunks * winners) : nullptr};
    const int64_t runs =
        std::clamp<int64_t>(ceil_div(count, SelectRound::kRun), 1, SelectRound::kMostThreads);
    encoder.launch(kernel, {lists * chunks, static_cast<int>(round_up(runs, kWarp))}, args);
  }
}

}  // namespace

void encode(Encoder& encoder, const Argmax& op) {
  launch_rounds(encoder, argmax_kernel(),
                {.x = rows_of(op.x), .indices = op.indices.row<int32_t>(0)}, op.x.rows, op.x.cols,
                1);
}

void encode(Encoder& encoder, const TopBlocks& op) {
  constexpr int kChunk = SelectRound::kChunk;
  const int64_t blocks = op.scores.rows / op.heads;
  const int64_t k = op.y.cols / op.heads;
  check(blocks <= kChunk || k <= kChunk / 2,
        "top_blocks: of more than {} blocks, cuda lists at most {}, not {}", kChunk, kChunk / 2, k);
  launch_rounds(encoder, top_kernel(),
                {.scores = rows_of(op.scores),
                 .tokens = static_cast<int>(op.scores.cols),
                 .valid = reinterpret_cast<const int32_t*>(rows_of(op.valid).data),
                 .force_begin = op.force_begin,
                 .force_end = op.force_end,
                 .k = static_cast<int>(k),
                 .y = rows_of(op.y)},
                op.heads * op.scores.cols, blocks, k);
}

}  // namespace packdot::cuda
