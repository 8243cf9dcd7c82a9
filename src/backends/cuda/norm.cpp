#include "backends/cuda/norm.h"

#include "ops/op.h"

namespace packdot::cuda {

static_assert(NormArgs::kRun == kActivationGroup && kMaxRotation <= 2 * NormArgs::kWarpRun);

void launch_norm(Launcher& launcher, const NormArgs& args) {
  constexpr int kMostBlocks = 32;
  // A block that takes many rows reads its weights once, and fetches each row ahead.
  const int64_t resident =
      int64_t{std::min(args.resident_threads() / args.threads(), kMostBlocks)} *
      launcher.gpu().multiprocessors();
  const int64_t at_once = std::max<int64_t>(resident / args.vectors_per_row, 1);
  const int64_t rows = args.rows <= 2 * at_once ? args.rows : at_once;
  launcher.launch(norm_kernel(args),
                  {rows * args.vectors_per_row, args.threads(), args.shared_bytes()}, args);
}

Prepared prepare_tokens(Launcher& launcher, NormArgs args, bool there) {
  const Operand operand = args.operand;
  const bool scaled = operand != Operand::Bf16;
  const bool changed = scaled || args.transforms();
  if (!changed && args.x.type == DType::BF16 && args.x.aligned() && args.length % 8 == 0) {
    return {operand, args.x, nullptr};
  }
  args.padded_length = round_up(args.length, NormArgs::kRun);
  const int64_t pitch = args.padded_length * (is_in_bytes(operand) ? 1 : 2);
  const bool groups = operand == Operand::ByteGroups;
  const int64_t rows = groups ? padded_tokens(args.rows) : args.rows;
  args.y = {launcher.take_workspace<std::byte>(rows * pitch), pitch,
            operand == Operand::ScaledF16 ? DType::F16 : DType::BF16};
  if (scaled)
    args.scales = launcher.take_workspace<float>(groups ? rows * args.length / kByteGroup : rows);
  if (!there) launch_norm(launcher, args);
  return {operand, args.y, args.scales};
}

void encode(Launcher& launcher, const RmsNorm& op) {
  const int64_t length = op.norm.weight.cols;
  launch_norm(launcher, {.x = rows_of(op.x),
                         .rows = op.x.rows,
                         .length = length,
                         .vectors_per_row = op.x.cols / length,
                         .weight = rows_of(op.norm.weight),
                         .weight_rows = static_cast<int>(op.norm.weight.rows),
                         .eps = op.norm.eps,
                         .y = rows_of(op.y),
                         .padded_length = length});
}

}  // namespace packdot::cuda
