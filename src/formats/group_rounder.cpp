// Tries scales and offsets, sixteen side by side, each with its own error feedback. Only what the
// format can store is tried, so the loss that decides is the true one. With few levels that loss
// is smooth, and the search closes in on its minimum. With many it is mostly luck, and a wide
// search does better.
#include "formats/group_rounder.h"

#include <numeric>

#include "formats/levels.h"
#include "formats/scales.h"

namespace packdot {
namespace {

using namespace search;

constexpr int kTrialVectors = 4;
constexpr int kTrials = kTrialVectors * kLanes;

/// weight = scale · level + offset.
struct Trials {
  std::array<Lanes, kTrialVectors> scale;
  std::array<Lanes, kTrialVectors> offset;
};

Lanes trial_numbers(int vector) { return Lanes{0, 1, 2, 3} + static_cast<float>(kLanes * vector); }

/// The scales or the offsets that one group can store: multiples of a step, or else any f16.
class Storable {
 public:
  Storable(SchemeId id, float step)
      : step_(step), inverse_(reciprocal(step)), multiples_(scheme_of(id).has_supers()) {
    const auto extreme = static_cast<float>(extreme_sub_scale(id));
    lowest_ = std::min(extreme, 0.0F);
    highest_ = extreme < 0 ? -extreme - 1 : extreme;
  }

  Lanes nearest(Lanes v) const {
    if (multiples_) return step_ * round_even(clamp(v * inverse_, lowest_, highest_));
    v = clamp(v, -kF16Max, kF16Max);
    for (int i = 0; i < kLanes; ++i) v[i] = f16_to_f32(f32_to_f16(v[i]));
    return v;
  }

  uint32_t bits(float value) const {
    if (!multiples_) return f32_to_f16(value);
    return static_cast<uint8_t>(static_cast<int>(round_even(value * inverse_)));
  }

 private:
  float step_;
  float inverse_;
  bool multiples_;
  float lowest_;
  float highest_;
};

template <class Levels>
class GroupSearch {
 public:
  GroupSearch(Layout layout, const Levels& levels, const GroupLoss& loss, std::span<float> values,
              float super_scale, float super_offset)
      : scheme_(scheme_of(layout.scheme)),
        levels_(levels),
        loss_(loss),
        values_(values),
        scales_(layout.scheme, super_scale),
        offsets_(layout.scheme, -super_offset),
        lowest_(static_cast<float>(level_of(scheme_, 0))),
        highest_(static_cast<float>(level_of(scheme_, (1 << scheme_.bits) - 1))) {}

  void run(int64_t group, UnpackedRow& row) {
    if (scheme_.offset != OffsetKind::None) {
      search_ends();
    } else {
      scheme_.bits > 4 ? sweep_scale() : search_scale();
    }
    row.scales[group] = scales_.bits(scale_);
    if (scheme_.offset != OffsetKind::None) row.offsets[group] = offsets_.bits(offset_);
    uint8_t* const codes = &row.codes[group * values_.size()];
    for (size_t j = 0; j < values_.size(); ++j) {
      codes[loss_.columns[j]] = levels_.codes(chosen_[j] + Lanes{})[0];
      values_[j] = scale_ * chosen_[j] + offset_;
    }
  }

 private:
  /// Puts the peak at sixteen levels, `spacing` apart, which need not be whole.
  void try_peak_at(float peak, float first, float spacing) {
    Trials trials{};
    for (int v = 0; v < kTrialVectors; ++v)
      trials.scale[v] = scales_.nearest(peak / (first + spacing * trial_numbers(v)));
    attempt(trials);
  }

  /// The peak goes near the lowest level, or else near the highest.
  void search_scale() {
    const float peak = peak_of(values_);
    const float step = static_cast<float>(level_of(scheme_, 1)) - lowest_;
    std::array<Lanes, kTrialVectors> targets;
    for (int v = 0; v < 3; ++v) targets[v] = lowest_ + step * (0.6F - 0.14F * trial_numbers(v));
    targets[3] = highest_ + step * (0.3F * trial_numbers(0) - 0.3F);
    Trials trials{};
    for (int v = 0; v < kTrialVectors; ++v) trials.scale[v] = scales_.nearest(peak / targets[v]);
    const int best = attempt(trials);
    try_peak_at(peak, targets[best / kLanes][best % kLanes] - 0.3F * step, 0.04F * step);
  }

  void sweep_scale() {
    const float peak = peak_of(values_);
    try_peak_at(peak, 1.03F * lowest_, -0.01F * lowest_);
    try_peak_at(peak, 0.87F * lowest_, -0.01F * lowest_);
    try_peak_at(peak, 1.03F * highest_, -0.01F * highest_);
  }

  /// Puts each end of the levels at four places around that of `ends`.
  void try_ends_at(Range ends, float spacing) {
    const Lanes places = spacing * (trial_numbers(0) - 1.5F);
    const Lanes low = ends.low + places;
    const Lanes high = ends.high + places;
    Trials trials;
    for (int v = 0; v < kTrialVectors; ++v) {
      trials.scale[v] = scales_.nearest((high[v] - low) / highest_);
      trials.offset[v] = offsets_.nearest(0.5F * (low + high[v] - trials.scale[v] * highest_));
    }
    attempt(trials);
  }

  void search_ends() {
    Range ends = range_of(values_);
    if (scheme_.has_supers()) ends.low = std::min(ends.low, 0.0F);
    const float spacing = (scheme_.bits > 4 ? 0.5F : 0.27F) * (ends.high - ends.low) / highest_;
    const auto refine = [&](float share) {
      try_ends_at({offset_, offset_ + scale_ * highest_}, share * spacing);
    };
    if (scheme_.bits < 4) {
      try_ends_at({ends.low + 0.7F * spacing, ends.high - 0.7F * spacing}, spacing);
      refine(0.6F);
      refine(0.36F);
      return;
    }
    for (const float low : {ends.low - 2 * spacing, ends.low + 2 * spacing}) {
      for (const float high : {ends.high - 2 * spacing, ends.high + 2 * spacing})
        try_ends_at({low, high}, spacing);
    }
    refine(0.6F);
  }

  /// Returns the best of these, and keeps it if it beats all before.
  int attempt(const Trials& trials) {
    const size_t count = values_.size();
    using Each = std::array<Lanes, kTrialVectors>;
    std::array<Each, kLargestGroup> errors, levels;
    Each inverse, losses{};
    for (int v = 0; v < kTrialVectors; ++v)
      inverse[v] = trials.scale[v] == 0.0F ? Lanes{} : 1.0F / trials.scale[v];
    for (size_t j = 0; j < count; ++j) {
      Each carried{};
      for (size_t i = 0; i < j && !loss_.feedback.empty(); ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < kTrialVectors; ++v)
          carried[v] += loss_.feedback[j * count + i] * errors[i][v];
      }
#pragma GCC unroll 4
      for (int v = 0; v < kTrialVectors; ++v) {
        const Lanes own = values_[j] - trials.offset[v];
        levels[j][v] = levels_.levels((own + carried[v]) * inverse[v]);
        errors[j][v] = own - trials.scale[v] * levels[j][v];
        const Lanes left = errors[j][v] + carried[v];
        losses[v] += loss_.importance[j] * left * left;
      }
    }
    const auto all = std::bit_cast<std::array<float, kTrials>>(losses);
    const auto best = static_cast<int>(std::ranges::min_element(all) - all.begin());
    if (std::isnan(least_) || all[best] < least_) {
      const int v = best / kLanes, lane = best % kLanes;
      least_ = all[best];
      scale_ = trials.scale[v][lane];
      offset_ = trials.offset[v][lane];
      for (size_t j = 0; j < count; ++j) chosen_[j] = levels[j][v][lane];
    }
    return best;
  }

  const Scheme& scheme_;
  Levels levels_;
  const GroupLoss& loss_;
  std::span<float> values_;
  Storable scales_;
  Storable offsets_;
  float lowest_;
  float highest_;

  float least_ = NAN;
  float scale_ = 0;
  float offset_ = 0;
  std::array<float, kLargestGroup> chosen_;
};

}  // namespace

bool can_weigh_errors(Format format) {
  const FormatInfo& info = format_info(format);
  if (info.gguf_id < 0 || info.read_only) return false;
  const Scheme& scheme = scheme_of(codec_of(format).storage.layout({format}).scheme);
  return (scheme.code == CodeKind::Linear || scheme.code == CodeKind::TableNl) &&
         scheme.granule <= kLargestGroup;
}

void round_group(Layout layout, const GroupLoss& loss, int64_t group, std::span<float> values,
                 UnpackedRow& row) {
  const int64_t super = group * layout.group / kSuperGroup;
  const auto search_with = [&](const auto& levels) {
    GroupSearch(layout, levels, loss, values, f16_to_f32(row.super_scales[super]),
                f16_to_f32(row.super_offsets[super]))
        .run(group, row);
  };
  const Scheme& scheme = scheme_of(layout.scheme);
  scheme.code == CodeKind::Linear ? search_with(EvenLevels(scheme)) : search_with(TableLevels());
}

PackedMatrix quantize_weighted(const PackedMatrix& source, Format format,
                               std::span<const float> importance, int threads) {
  PackedMatrix plain = quantize(source, format, {.threads = threads});
  if (!can_weigh_errors(format) || plain.multiplier != 1) return plain;
  const RowSource start({plain});
  const int64_t run = source.rows / (std::ssize(importance) / source.cols);
  std::array<int, kLargestGroup> columns;
  std::iota(columns.begin(), columns.end(), 0);
  return build_matrix(without_arrays(plain), threads, [&](Layout layout) -> RowMaker {
    return [&, layout, values = std::vector<float>(source.cols)](int64_t row,
                                                                 UnpackedRow& out) mutable {
      start.unpack(row, out);
      dequantize_row(source, row, values);
      const auto own = importance.subspan(row / run * source.cols, source.cols);
      const float mean_square =
          std::inner_product(values.begin(), values.end(), values.begin(), 0.0F) /
          static_cast<float>(source.cols);
      std::array<float, kLargestGroup> weights;
      for (int64_t first = 0; first < source.cols; first += layout.group) {
        // Least squares alone would shrink large weights, which nothing here makes up for.
        for (int j = 0; j < layout.group; ++j)
          weights[j] =
              own[first + j] * std::sqrt(mean_square + values[first + j] * values[first + j]);
        round_group(layout, {columns, weights}, first / layout.group,
                    std::span(values).subspan(first, layout.group), out);
      }
    };
  });
}

}  // namespace packdot
