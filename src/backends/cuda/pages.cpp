#include "backends/cuda/kernels/pages.h"

#include "backends/cuda/kernels/compress.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/operands.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

void launch_run(Launcher& launcher, const Kernel<PageRunArgs>& kernel, const PageRun& run,
                const Tensor& x, const Rows& y) {
  PageRunArgs args = {.layout = kv::PageLayout(run.shape),
                      .basis = rows_of(run.basis).data,
                      .x = rows_of(x),
                      .queries = static_cast<int>(x.rows),
                      .y = y};
  for (std::span rest = run.pages; !rest.empty(); rest = rest.subspan(args.count)) {
    args.count = static_cast<int>(std::min<size_t>(rest.size(), PageRunArgs::kMostPages));
    std::ranges::transform(rest.first(args.count), args.pages.begin(),
                           [](const Tensor& page) { return page.row(0); });
    launcher.launch(kernel,
                    {args.count * ceil_div(x.rows, PageRunArgs::kQueries), PageRunArgs::kThreads},
                    args);
    args.first_page += args.count;
  }
  launcher.detail("{}", name_of(run.shape.format));
}

}  // namespace

void encode(Launcher& launcher, const KvCompress& op) {
  constexpr int64_t kMostWorkspace = int64_t{64} << 20;
  const auto side = [&](const Tensor& pages, const PageFormat& format) {
    const kv::PageLayout layout(shape_of(op.cache, format));
    return CompressSide{rows_of(pages), layout, CompressScratch(layout)};
  };
  CompressArgs args = {.pool = pool_of(op.cache),
                       .sides = {side(op.packed.keys, op.packed.key_format),
                                 side(op.packed.values, op.packed.value_format)},
                       .pages = op.packed.keys.rows / op.cache.kv_heads,
                       .bounds = rows_of(op.packed.bounds),
                       .sources = op.sources.row<int32_t>(0),
                       .targets = op.targets.row<int32_t>(0),
                       .tasks = op.targets.cols * op.cache.kv_heads * 2};
  const int64_t bytes =
      round_up(4 * std::max(args.sides[0].scratch.floats, args.sides[1].scratch.floats), 16);
  int64_t blocks = std::min(args.tasks, int64_t{2} * launcher.gpu().multiprocessors());
  const bool in_shared = bytes <= launcher.gpu().most_shared_bytes();
  if (!in_shared) {
    blocks = std::clamp<int64_t>(kMostWorkspace / bytes, 1, blocks);
    args.scratch = {launcher.take_workspace<std::byte>(blocks * bytes), bytes};
  }
  launcher.launch(compress_kernel(),
                  {blocks, CompressArgs::kThreads, in_shared ? static_cast<int>(bytes) : 0}, args);
  launcher.detail("{}, {}", name_of(op.packed.key_format), name_of(op.packed.value_format));
}

void encode(Launcher& launcher, const ScorePages& op) {
  launch_run(launcher, score_pages_kernel(), op.keys, op.q, rows_of(op.y));
}

void encode(Launcher& launcher, const MixPages& op) {
  const int64_t pages = std::ssize(op.values.pages);
  const int64_t elements = op.y.rows * op.y.cols;
  const Rows parts = {launcher.take_workspace<std::byte>(4 * pages * elements), 4 * op.y.cols};
  launch_run(launcher, mix_pages_kernel(), op.values, op.weights, parts);
  launcher.launch(
      add_pages_kernel(), {ceil_div(elements, AddPagesArgs::kThreads), AddPagesArgs::kThreads},
      {parts, pages, op.y.rows, static_cast<int>(op.y.cols), rows_of(op.residual), rows_of(op.y)});
}

void encode(Launcher& launcher, const PageRelevance& op) {
  const int64_t size = op.bounds.cols / 2;
  const int64_t lists = op.q.rows * op.kv_heads;
  // A warp reads its pages one after another, so it takes many only if the device stays full.
  const int64_t filling = int64_t{4} * RelevanceArgs::kWarps * launcher.gpu().multiprocessors();
  const int64_t places = std::min<int64_t>(ceil_div(lists * op.page_table.cols, filling), kWarp);
  const int64_t warps = lists * ceil_div(op.page_table.cols, places);
  launcher.launch(relevance_kernel(),
                  {ceil_div(warps, RelevanceArgs::kWarps), RelevanceArgs::kWarps * kWarp},
                  {.q = rows_of(op.q),
                   .tokens = static_cast<int>(op.q.rows),
                   .heads_per_kv_head = static_cast<int>(op.q.cols / size / op.kv_heads),
                   .bounds = rows_of(op.bounds),
                   .pages = op.bounds.rows / op.kv_heads,
                   .kv_heads = op.kv_heads,
                   .head_size = static_cast<int>(size),
                   .page_table = rows_of(op.page_table),
                   .table_places = static_cast<int>(op.page_table.cols),
                   .query_starts = op.query_starts.row<int32_t>(0),
                   .sequences = static_cast<int>(op.page_table.rows),
                   .valid = op.valid.row<int32_t>(0),
                   .places = static_cast<int>(places),
                   .y = rows_of(op.y)});
}

}  // namespace packdot::cuda
