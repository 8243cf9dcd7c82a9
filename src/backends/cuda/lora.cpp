#include "backends/cuda/kernels/lora.h"

#include "backends/cuda/launcher.h"
#include "backends/cuda/linear.h"
#include "core/check.h"
#include "ops/lora.h"

namespace packdot::cuda {
namespace {

/// Of a band, however its tokens are spread over the adapters and over none.
int most_runs(int tokens, int adapters) {
  tokens = std::min(tokens, LoraArgs::kBandTokens);
  const int groups = std::min(tokens, adapters + 1);
  return groups + (tokens - groups) / LoraArgs::kRunTokens;
}

LoraForm form_of(const AddLora& op) {
  const DType type = op.swiglu ? DType::BF16 : DType::F32;
  const auto suits = [&](const Tensor& tensor) {
    return tensor.type == type && rows_of(tensor).aligned();
  };
  if (op.y.cols % 4 != 0 || !suits(op.product) || !suits(op.y)) return LoraForm::Any;
  if (op.residual && (op.swiglu || !suits(op.residual))) return LoraForm::Any;
  return op.swiglu ? LoraForm::SwiGlu : LoraForm::Plain;
}

/// With few tokens, reading `a` from memory is a good part of the next one's latency.
void ask_for_next(const Launcher& launcher, LoraArgs& args) {
  constexpr size_t kMostOpsAhead = 4;
  const std::span<const Op> ops = launcher.following();
  for (const Op& op : ops.first(std::min(ops.size(), kMostOpsAhead))) {
    const auto* next = std::get_if<AddLora>(&op);
    if (next == nullptr || args.tokens > LoraArgs::kBandTokens) continue;
    const LoraShape shape(*next);
    if (shape.adapters != args.adapter_count) return;
    args.next_a = next->a.row(0);
    args.next_bytes = static_cast<int>(shape.all_ranks() * next->a.cols * size_of(DType::BF16));
    return;
  }
}

void launch_lora(Launcher& launcher, const AddLora& op) {
  static_assert(AddLora::kMostParts == LoraArgs::kMostParts);
  const Gpu& gpu = launcher.gpu();
  const LoraShape shape(op);
  check(std::max(shape.all_ranks() * op.x.cols, shape.rank * op.product.cols) <= INT32_MAX / 4,
        "add_lora: an adapter's matrices are too large for cuda");
  check(op.a.type == DType::BF16, "add_lora: cuda takes a and b only in bf16");
  check(shape.all_ranks() <= LoraArgs::kMostRanks,
        "add_lora: cuda takes up to {} ranks in all parts together, not {}", LoraArgs::kMostRanks,
        shape.all_ranks());
  LoraArgs args = {.x = rows_of(op.x),
                   .norm = op.norm.weight ? op.norm.weight.row<float>(0) : nullptr,
                   .eps = op.norm.eps,
                   .mean_factor = 1 / static_cast<float>(op.x.cols),
                   .product = rows_of(op.product),
                   .residual = rows_of(op.residual),
                   .y = rows_of(op.y),
                   .adapters = op.adapters.row<int32_t>(0),
                   .a = op.a.row<uint16_t>(0),
                   .b = op.b.row<uint16_t>(0),
                   .adapter_count = static_cast<int>(shape.adapters),
                   .tokens = static_cast<int>(op.x.rows),
                   .inputs = static_cast<int>(op.x.cols),
                   .outputs = static_cast<int>(op.y.cols),
                   .rank = static_cast<int>(shape.rank),
                   .parts = shape.parts,
                   .swiglu = op.swiglu,
                   .activation = op.activation};
  for (int part = 0; part < shape.parts; ++part)
    args.ends[part] = static_cast<int>(shape.ends[part]);
  const bool beside = leads_lora(gpu, std::get_if<Linear>(launcher.previous()), &op);
  args.turn = beside ? Turn::Follows : Turn::Alone;

  ask_for_next(launcher, args);

  args.runs = most_runs(args.tokens, args.adapter_count);
  const int64_t runs = args.runs * ceil_div(op.x.rows, LoraArgs::kBandTokens);
  const int64_t each = std::max<int64_t>(2 * gpu.multiprocessors() / runs, 1);
  constexpr int kMostSharedBytes = 80 * 1024;
  args.splits = gpu.hopper() ? kMostClusterBlocks : 1;
  while (args.splits > 1 && (args.splits > each || args.shared_bytes() > kMostSharedBytes))
    args.splits /= 2;
  const int64_t team_cols = int64_t{args.splits} * LoraArgs::kWarps * LoraArgs::kStripCols;
  const int64_t teams = std::min(each / args.splits, ceil_div(op.y.cols, team_cols));
  launcher.launch((args.splits > 1 ? hopper_lora_kernel : lora_kernel)(form_of(op)),
                  {.blocks = teams * args.splits,
                   .threads = LoraArgs::kThreads,
                   .shared_bytes = args.shared_bytes(),
                   .cluster = args.splits,
                   .slices = static_cast<int>(runs)},
                  args);
}

}  // namespace

void encode(Launcher& launcher, const AddLora& op) {
  // A grid has at most 65,535 slices, and each token may be a run of its own.
  launcher.for_each_band(op.x.rows, 32768, [&](int64_t first, int64_t count) {
    AddLora band = op;
    for (Tensor* rows : {&band.x, &band.product, &band.residual, &band.y})
      *rows = *rows ? rows->slice_rows(first, count) : Tensor();
    band.adapters = op.adapters.slice_cols(first, count);
    launch_lora(launcher, band);
  });
}

}  // namespace packdot::cuda
