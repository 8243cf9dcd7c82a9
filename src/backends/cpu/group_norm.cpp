// Measures runs of pixels apart and joins their moments in order, so that the result does not
// depend on the threads.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "core/math.h"

PACKDOT_SIMD_BEGIN

namespace {

constexpr int64_t kRunPixels = 256;

struct Moments {
  double count;
  double mean;
  double squares;  ///< about the mean

  void join(const Moments& other) {
    const double gap = other.mean - mean;
    const double share = other.count / (count + other.count);
    squares += other.squares + gap * gap * count * share;
    mean += gap * share;
    count += other.count;
  }
};

struct Buffers {
  Buffers(const GroupNormFactors& op, Workspace& workspace)
      : runs(ceil_div(op.x.rows, kRunPixels)),
        channels(round_up(op.x.cols, kLanes)),
        moments(workspace.shared<Moments>(runs * op.groups)),
        means(workspace.own<float>(channels)),
        squares(workspace.own<float>(channels)) {}

  int64_t runs;
  int64_t channels;  ///< padded
  Moments* moments;  ///< [runs, groups]
  float* means;
  float* squares;
};

/// Takes two passes, since a mean may be far larger than the deviation. The second reads the cache.
void measure(const GroupNormFactors& op, int64_t run, const Buffers& buffers) {
  const int64_t first = run * kRunPixels;
  const int64_t pixels = std::min(kRunPixels, op.x.rows - first);
  float* const means = buffers.means;
  float* const squares = buffers.squares;
  std::fill_n(means, buffers.channels, 0.0F);
  std::fill_n(squares, buffers.channels, 0.0F);
  for (int64_t pixel = first; pixel < first + pixels; ++pixel) {
    const Row row = row_of(op.x, pixel);
    for (int64_t c = 0; c < row.size; c += kLanes) store(load(means + c) + row.get(c), means + c);
  }
  for (int64_t c = 0; c < op.x.cols; ++c) means[c] /= static_cast<float>(pixels);
  for (int64_t pixel = first; pixel < first + pixels; ++pixel) {
    const Row row = row_of(op.x, pixel);
    for (int64_t c = 0; c < row.size; c += kLanes) {
      const Floats gap = row.get(c) - load(means + c);
      store(hn::MulAdd(gap, gap, load(squares + c)), squares + c);
    }
  }

  Moments* const groups = buffers.moments + run * op.groups;
  std::fill_n(groups, op.groups, Moments{});
  for (int64_t c = 0; c < op.x.cols; ++c) {
    groups[c * op.groups / op.x.cols].join({static_cast<double>(pixels), means[c], squares[c]});
  }
}

void write_factors(const GroupNormFactors& op, int64_t group, const Buffers& buffers) {
  Moments all = {};
  for (int64_t run = 0; run < buffers.runs; ++run)
    all.join(buffers.moments[run * op.groups + group]);
  const double inverse = 1 / std::sqrt(all.squares / all.count + op.eps);
  const int64_t size = op.x.cols / op.groups;
  for (int64_t c = group * size; c < (group + 1) * size; ++c) {
    const double factor = load_float(op.weight.row(0), op.weight.type, c) * inverse;
    const double bias = load_float(op.bias.row(0), op.bias.type, c);
    op.y.row<float>(0)[c] = static_cast<float>(factor);
    op.y.row<float>(1)[c] = static_cast<float>(bias - factor * all.mean);
  }
}

}  // namespace

void reserve(const GroupNormFactors& op, Workspace& workspace) { Buffers(op, workspace); }

void run(const GroupNormFactors& op, Worker& worker, Workspace& workspace) {
  const Buffers buffers(op, workspace);
  for (const int64_t task : worker.share(buffers.runs)) measure(op, task, buffers);
  for (const int64_t group : worker.share(op.groups)) write_factors(op, group, buffers);
}

PACKDOT_SIMD_END
