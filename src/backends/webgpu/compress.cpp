#include <bit>

#include "backends/webgpu/pages.h"
#include "core/check.h"
#include "formats/kv/constants.h"
#include "ops/op.h"

namespace packdot::webgpu {
namespace {

constexpr int kEncoderThreads = 256;
/// A thread holds a whole group of turbo3, and a workgroup a square matrix of a learned basis.
constexpr int kMostFittedGroup = 512;

/// With what shaders/page_writer.wgsl needs to find the page that it reads and the one it writes.
Kernel page_kernel(std::string_view name, const KvCompress& op, const Run& run, const Tensor& rows,
                   const Tensor& pool) {
  return Kernel(name, kEncoderThreads)
      .reads("x", rows)
      .reads("sources", run.cols(op.sources))
      .reads("targets", run.cols(op.targets))
      .writes("pool", pool)
      .pass("kv_heads", op.cache.kv_heads)
      .pass("page_tokens", op.cache.page_tokens);
}

void compress(Recorder& recorder, const KvCompress& op, const Tensor& rows, const Tensor& pool,
              const PageFormat& given) {
  const kv::PageLayout layout(shape_of(op.cache, given));
  const PageFormat& format = layout.format;
  const bool learned = layout.has(kv::Array::Basis);
  check(format.group <= kMostFittedGroup || (format.mode != PageMode::Turbo3 && !layout.low_rank()),
        "kv_compress: WebGPU takes {} pages with groups of up to {}", name_of(given),
        kMostFittedGroup);
  const bool fitted = format.mode == PageMode::Lut || layout.low_rank();
  const std::string_view name = layout.low_rank() ? "encode_low_rank"
                                : fitted          ? "encode_lut"
                                                  : "encode_scaled";
  const int64_t parts = fitted ? layout.groups * format.segments : 1;
  const int64_t heads = op.cache.kv_heads;
  // Each column of a block, with a row of its basis and its energy.
  const int64_t work = layout.low_rank() ? format.group * (layout.rows + format.group + 1) : 0;

  for (const Run& run : recorder.runs(op.targets.cols, {}, 4 * work * parts * heads)) {
    const int64_t pages = run.count * heads;
    recorder.dispatch(page_kernel("clear_pages", op, run, rows, viewed_as(DType::I32, pool)),
                      pages);
    Kernel kernel = page_kernel(name, op, run, rows, pool);
    for (const auto& [key, value] : definitions_of(layout)) kernel.define(key, value);
    if (work > 0) {
      kernel.writes("work", recorder.scratch(Scratch::kFirst, DType::F32, pages * parts, work));
    }
    for (size_t i = 0; i < kv::kCentroids.size(); ++i) {
      kernel.define(fmt::format("CENTROID_{}", i), std::bit_cast<uint32_t>(kv::kCentroids[i]));
    }
    kernel.define("LEARNED", learned)
        .define("REFINE_STEPS", kv::kRefineSteps)
        .pass("least_scale", kv::kLeastScale)
        .pass("least_norm", kv::kLeastNorm)
        .pass("settled_move", kv::kSettledMove);
    recorder.dispatch(std::move(kernel), pages * parts);
  }
}

}  // namespace

void encode(Recorder& recorder, const KvCompress& op) {
  const PackedPages& packed = op.packed;
  compress(recorder, op, op.cache.keys, packed.keys, packed.key_format);
  compress(recorder, op, op.cache.values, packed.values, packed.value_format);
  if (!packed.bounds) return;
  const Run all = {0, op.targets.cols};
  recorder.dispatch(page_kernel("page_bounds", op, all, op.cache.keys, packed.bounds),
                    all.count * op.cache.kv_heads);
}

}  // namespace packdot::webgpu
