#include "backends/webgpu/pages.h"

#include "core/math.h"

namespace packdot::webgpu {
namespace {

constexpr int kPageThreads = 128;

std::string_view mode_of(const PageFormat& format) {
  constexpr std::array<std::string_view, 3> kEscapes = {"f16", "f32", "int8"};
  constexpr std::array<std::string_view, 6> kModes = {"affine", "lut",      "low_rank",
                                                      "",       "low_rank", "turbo3"};
  return format.mode == PageMode::Escape ? kEscapes[static_cast<int>(format.escape)]
                                         : kModes[static_cast<int>(format.mode)];
}

std::string_view basis_of(const kv::PageLayout& layout) {
  if (!layout.fixed_basis()) return layout.shares_basis() ? "apart" : "stored";
  return layout.format.basis == ProjectBasis::Hadamard ? "hadamard" : "dct";
}

/// A dispatch has few bindings, so pages that each have their own memory are copied into a pool.
Kernel with_gathered(Recorder& recorder, std::string_view name, const PageRun& run) {
  const int64_t bytes = run.pages.front().cols;
  const Tensor pool = recorder.scratch(Scratch::kFirst, DType::U8, std::ssize(run.pages), bytes);
  for (int64_t i = 0; i < pool.rows; ++i) recorder.copy(pool.slice_rows(i, 1), run.pages[i], bytes);
  Kernel kernel(name, kPageThreads);
  bind_pages(kernel, "pages", pool, run.shape);
  return kernel.reads("basis", run.basis);
}

}  // namespace

Definitions definitions_of(const kv::PageLayout& layout) {
  using enum kv::Array;
  const PageFormat& format = layout.format;
  const auto at = [&](kv::Array array) { return layout.offsets[static_cast<int>(array)]; };
  return {{"MODE", mode_of(format)},
          {"BASIS", basis_of(layout)},
          {"PER_CHANNEL", format.per_channel},
          {"SYMMETRIC", format.symmetric},
          {"CENTRED", format.mode == PageMode::Project},
          {"TOKENS", layout.tokens},
          {"CHANNELS", layout.head_size},
          {"ROWS", layout.rows},
          {"COLS", layout.cols},
          {"BITS", format.bits},
          {"GROUP", format.group},
          {"GROUPS", layout.groups},
          {"RANK", format.rank},
          {"SEGMENTS", format.segments},
          {"ZERO", layout.zero_code()},
          {"ROW_STRIDE", layout.row_stride()},
          {"GROUP_STRIDE", layout.group_stride()},
          {"SCALES_AT", at(Scales)},
          {"BIAS_AT", at(Bias)},
          {"CODEBOOKS_AT", at(Codebooks)},
          {"COEFFS_AT", at(Coeffs)},
          {"BASIS_AT", at(Basis)},
          {"MEAN_AT", at(Mean)}};
}

void bind_pages(Kernel& kernel, std::string_view name, const Tensor& pool, const PageShape& shape) {
  kernel.reads(name, pool).instantiate("page.wgsl", name, definitions_of(kv::PageLayout(shape)));
}

void encode(Recorder& recorder, const ScorePages& op) {
  const Kernel gathered = with_gathered(recorder, "score_pages", op.keys);
  for (const Run& run : recorder.runs(op.y.rows, {op.q, op.y})) {
    recorder.dispatch_threads(
        Kernel(gathered).reads("q", run.rows(op.q)).writes("y", run.rows(op.y)),
        run.count * op.y.cols);
  }
}

void encode(Recorder& recorder, const MixPages& op) {
  const Kernel gathered = with_gathered(recorder, "mix_pages", op.values);
  for (const Run& run : recorder.runs(op.y.rows, {op.weights, op.y, op.residual})) {
    recorder.dispatch(Kernel(gathered)
                          .reads("weights", run.rows(op.weights))
                          .reads("residual", run.rows(op.residual))
                          .writes("y", run.rows(op.y)),
                      run.count * ceil_div(op.y.cols, 4));
  }
}

}  // namespace packdot::webgpu
