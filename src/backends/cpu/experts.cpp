// A grouped product: the pairs of a token and an expert are sorted by expert into *slots*, so that
// each expert's weights are read once, by the kernels of Linear.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "backends/cpu/factor.h"
#include "backends/cpu/kernels.h"
#include "core/math.h"

PACKDOT_SIMD_BEGIN

namespace {

/// Longer batches go in bands of this many pairs, which bounds the workspace.
constexpr int64_t kBandPairs = 8192;

/// Neighbouring slots of one expert, at most kTaskTokens.
struct Run {
  int64_t expert;
  int64_t first;
  int64_t count;
};

class GroupedProduct {
 public:
  GroupedProduct(const Experts& op, Workspace& workspace)
      : op_(op),
        experts_(op.down.experts()),
        chosen_(op.experts.cols),
        band_(std::min(op.x.rows, kBandPairs / chosen_)),
        gate_(op.gate_up.data().segments.front(), experts_, band_ * chosen_, workspace),
        up_(op.gate_up.uniform()
                ? gate_
                : Factor(op.gate_up.data().segments.back(), experts_, band_ * chosen_, workspace)),
        down_(op.down.data().segments.front(), experts_, band_ * chosen_, workspace),
        hidden_(take(workspace, op.down.cols(), round_up(op.down.cols(), kSuperGroup))),
        outputs_(take(workspace, op.y.cols, round_up(op.y.cols, kLanes))),
        row_(workspace.own<float>(round_up(op.x.cols, kSuperGroup))),
        sums_(workspace.own<float>((std::min(band_ * chosen_, kTaskTokens) + kLargestBatch) *
                                   kSumsStride)),
        slots_(workspace.own<int32_t>(band_ * chosen_)),
        ends_(workspace.own<int32_t>(experts_)),
        runs_(workspace.own<Run>(experts_ + kBandPairs / kTaskTokens)) {}

  void run(Worker& worker) {
    const int64_t gate_strips = ceil_div(op_.down.cols(), kStripWidth);
    const int64_t down_strips = ceil_div(op_.y.cols, kStripWidth);
    for (first_token_ = 0; first_token_ < op_.x.rows; first_token_ += band_) {
      const int64_t tokens = std::min(band_, op_.x.rows - first_token_);
      const int64_t runs = sort(tokens);
      const int64_t slots = ends_[experts_ - 1];
      for (const int64_t m : worker.share(tokens + 1)) m < tokens ? scatter(m) : clear_after(slots);
      for (const int64_t task : worker.share(runs * gate_strips)) {
        gate(runs_[task / gate_strips], task % gate_strips * kStripWidth);
      }
      for (const int64_t slot : worker.share(slots)) down_.convert(hidden_.row<float>(slot), slot);
      for (const int64_t task : worker.share(runs * down_strips)) {
        const int64_t row = task % down_strips * kStripWidth;
        multiply(down_, runs_[task / down_strips], row, op_.y.cols - row, 0, op_.down_bias)
            .write(outputs_, {}, row);
      }
      for (const int64_t m : worker.share(tokens)) combine(m);
    }
  }

 private:
  /// Two strips, each of which may start anywhere in a tile.
  static constexpr int64_t kSumsStride = 2 * (kStripWidth + kTileRows);

  /// A row of floats for each slot.
  Tensor take(Workspace& workspace, int64_t cols, int64_t stride) const {
    // An odd number of lines spreads the rows over the sets of the cache.
    stride = round_up(stride, kCacheLine / 4) | kCacheLine / 4;
    return {workspace.shared<float>(band_ * chosen_ * stride), DType::F32, band_ * chosen_, cols,
            stride};
  }

  /// -1 for one outside the matrices.
  int32_t expert_of(int64_t pair) const {
    const int32_t expert = op_.experts.row<int32_t>(first_token_ + pair / chosen_)[pair % chosen_];
    return expert >= 0 && expert < experts_ ? expert : -1;
  }

  /// A counting sort, which each thread does for itself rather than wait. Returns the runs.
  int64_t sort(int64_t tokens) const {
    std::fill_n(ends_, experts_, 0);
    for (int64_t pair = 0; pair < tokens * chosen_; ++pair) {
      if ((slots_[pair] = expert_of(pair)) >= 0) ++ends_[slots_[pair]];
    }
    int64_t runs = 0;
    for (int32_t expert = 0, first = 0; expert < experts_; ++expert) {
      const int32_t count = std::exchange(ends_[expert], first);
      for (int64_t done = 0; done < count; done += kTaskTokens) {
        runs_[runs++] = {expert, first + done, std::min(count - done, kTaskTokens)};
      }
      first += count;
    }
    for (int32_t& slot : std::span(slots_, tokens * chosen_)) {
      if (slot >= 0) slot = ends_[slot]++;
    }
    return runs;
  }

  std::span<const int32_t> slots_of(int64_t m) const {
    return {slots_ + m * chosen_, static_cast<size_t>(chosen_)};
  }

  void scatter(int64_t m) const {
    normalize(row_of(op_.x, first_token_ + m), op_.norm, row_of(row_, op_.x.cols));
    scatter(m, gate_);
    if (up_.input != gate_.input) scatter(m, up_);
  }

  void scatter(int64_t m, const Factor& factor) const {
    const std::byte* converted = nullptr;
    for (const int32_t slot : slots_of(m)) {
      if (slot < 0) continue;
      if (converted != nullptr) {
        std::memcpy(factor.record(slot), converted, factor.stride);
      } else {
        factor.convert(row_, slot);
        converted = factor.record(slot);
      }
    }
  }

  void clear_after(int64_t slots) const {
    for (const Factor* factor : {&gate_, &up_, &down_}) factor->clear_after(slots);
  }

  /// The strip from a row of the run's expert on, in the first or the second `half` of the sums.
  Strip multiply(const Factor& factor, const Run& run, int64_t row, int64_t rows_left, int half,
                 const Tensor& biases) const {
    const Extent extent = {run.first, run.count, std::min(kStripWidth, rows_left)};
    const StripProduct product = factor.product(kSumsStride);
    if (half == 0) product.clear(extent, sums_);
    return product.multiply(extent, run.expert * factor.expert_rows + row,
                            sums_ + half * kSumsStride / 2,
                            biases ? biases.slice_rows(run.expert, 1) : biases,
                            half == 0 ? row : biases.cols - rows_left);
  }

  void gate(const Run& run, int64_t row) const {
    const int64_t width = op_.down.cols();
    const Strip gates = multiply(gate_, run, row, width - row, 0, op_.gate_up_bias);
    gates.apply_activation(op_.activation, multiply(up_, run, up_.expert_rows - width + row,
                                                    width - row, 1, op_.gate_up_bias));
    gates.write(hidden_, {}, row);
  }

  void combine(int64_t m) const {
    const int64_t token = first_token_ + m;
    const float* const shares = op_.shares.row<float>(token);
    const std::span<const int32_t> slots = slots_of(m);
    const Row y = row_of(op_.y, token);
    for (int64_t i = 0; i < y.size; i += kLanes) {
      Floats sum = op_.residual ? row_of(op_.residual, token).get(i) : splat(0);
      for (size_t j = 0; j < slots.size(); ++j) {
        if (slots[j] >= 0)
          sum = hn::MulAdd(splat(shares[j]), load(outputs_.row<float>(slots[j]) + i), sum);
      }
      y.set(i, sum);
    }
  }

  const Experts& op_;
  int64_t experts_;
  int64_t chosen_;
  int64_t band_;  ///< tokens
  Factor gate_;
  Factor up_;  ///< the same as the gate, unless their layouts differ
  Factor down_;
  Tensor hidden_;
  Tensor outputs_;
  float* row_;
  float* sums_;
  int32_t* slots_;  ///< of each pair, or -1
  int32_t* ends_;   ///< of each expert's slots
  Run* runs_;
  int64_t first_token_ = 0;
};

}  // namespace

void reserve(const Experts& op, Workspace& workspace) { GroupedProduct(op, workspace); }

std::string details(const Experts& op) {
  std::string text;
  for (const Matrix* matrix : {&op.gate_up, &op.down}) {
    for (const MatrixSegment& segment : matrix->data().segments) {
      const SchemeId scheme = segment.layout.scheme;
      text += fmt::format("{}{} by {}", text.empty() ? "" : "; ", scheme_of(scheme).name,
                          default_kernel(scheme).input->name);
    }
  }
  return text;
}

void run(const Experts& op, Worker& worker, Workspace& workspace) {
  GroupedProduct(op, workspace).run(worker);
}

PACKDOT_SIMD_END
