// The quantisers that search. For each group they round to a family of grids around the one that
// just spans it, fit the scale (and offset) to those levels by weighted least squares, and keep the
// best fit. Then the scales are rounded as the format stores them, and the codes chosen afresh.
#include <array>

#include "formats/levels.h"
#include "formats/scales.h"

namespace packdot {
namespace {

using namespace search;

constexpr int kMostGroups = kSuperGroup / 16;

/// A group, divided by `unit` so that no sum overflows or vanishes, with each value's importance.
struct Sample {
  int count;
  std::array<Lanes, kLargestGroup / kLanes> x;
  std::array<Lanes, kLargestGroup / kLanes> weight;

  /// `weigh` takes values and the group's root mean square.
  Sample(std::span<const float> values, float unit, auto weigh)
      : count(static_cast<int>(values.size()) / kLanes) {
    Lanes squares{};
    for (int i = 0; i < count; ++i) {
      x[i] = load_unaligned<Lanes>(&values[size_t{kLanes} * i]) / unit;
      squares += x[i] * x[i];
    }
    const float rms = std::sqrt(total(squares) / static_cast<float>(values.size()));
    for (int i = 0; i < count; ++i) weight[i] = weigh(x[i], rms);
  }
};

/// weight = scale · level - drop.
struct Fit {
  float scale = 0.0F;
  float drop = 0.0F;
};

/// The scale for a grid without offset. Each of `targets` is a level to try the peak at.
Fit fit_scale(std::span<const float> values, const auto& grid, std::span<const float> targets) {
  const float peak = peak_of(values);
  if (peak == 0.0F) return {};
  const Sample s(values, peak, [](Lanes x, float rms) { return x * x + 0.5F * rms * rms; });
  float best_scale = 0.0F;
  float best_gain = 0.0F;
  for (const float target : targets) {
    Lanes sum_lx{}, sum_ll{};
    for (int i = 0; i < s.count; ++i) {
      const Lanes level = grid.levels(s.x[i] * target);
      const Lanes weighted = s.weight[i] * level;
      sum_lx += weighted * s.x[i];
      sum_ll += weighted * level;
    }
    const float scale = total(sum_lx) / total(sum_ll);
    const float gain = scale * total(sum_lx);  // how far the fit lowers the squared error
    best_scale = gain > best_gain ? scale : best_scale;
    best_gain = std::max(best_gain, gain);
  }
  return {.scale = best_scale * peak};
}

/// The scale and the drop, neither negative. Each of `targets` is a count of steps to try the range
/// at.
Fit fit_scale_and_drop(std::span<const float> values, const EvenLevels& grid,
                       std::span<const float> targets) {
  const float unit = largest_magnitude(values);
  if (unit == 0.0F) return {};
  const Range range = range_of(values);
  const float low = std::min(range.low, 0.0F) / unit;
  const float span = range.high / unit - low;
  if (span == 0.0F) return {.drop = unit};

  const Sample s(values, unit, [](Lanes x, float rms) { return (x < 0.0F ? -x : x) + 2.0F * rms; });
  Lanes sum_w{}, sum_x{};
  for (int i = 0; i < s.count; ++i) {
    sum_w += s.weight[i];
    sum_x += s.weight[i] * s.x[i];
  }
  const float w = total(sum_w);
  const float mean = total(sum_x) / w;

  Fit best{span / grid.highest, -low};
  float best_gain = 0.0F;
  const auto consider = [&](float drop, float inverse) {
    Lanes sum_l{}, sum_ll{}, sum_lx{};
    for (int i = 0; i < s.count; ++i) {
      const Lanes level = grid.levels((s.x[i] + drop) * inverse);
      const Lanes weighted = s.weight[i] * level;
      sum_l += weighted;
      sum_ll += weighted * level;
      sum_lx += weighted * (s.x[i] - mean);
    }
    // Gains are measured from the fit by the mean alone, which keeps them free of cancellation.
    const float l = total(sum_l), ll = total(sum_ll), lx = total(sum_lx);
    Fit fit{.scale = lx / (ll - l * l / w)};
    fit.drop = fit.scale * l / w - mean;
    float gain = fit.scale * lx;
    if (!(fit.drop >= 0.0F && fit.scale >= 0.0F && std::isfinite(gain))) {
      fit = {.scale = (lx + mean * l) / ll};
      gain = fit.scale * fit.scale * ll - mean * mean * w;
    }
    if (gain > best_gain && fit.scale >= 0.0F) {
      best = fit;
      best_gain = gain;
    }
  };
  for (const float target : targets) consider(-low, target / span);
  // Those grids all start at the lowest value; these are free to leave it.
  for (const float stretch : {1.0F, 1.02F, 0.98F, 1.0F}) consider(best.drop, stretch / best.scale);
  return {best.scale * unit, best.drop * unit};
}

void set_codes(std::span<const float> values, const auto& grid, Fit fit, uint8_t* codes) {
  const float inverse = reciprocal(fit.scale);
  for (size_t at = 0; at < values.size(); at += kLanes) {
    const IntLanes some = grid.codes((load_unaligned<Lanes>(&values[at]) + fit.drop) * inverse);
    for (int i = 0; i < kLanes; ++i) codes[at + i] = some[i];
  }
}

/// Rounds `values` to multiples of an f16, which it returns. Their peak takes the factor `extreme`.
uint16_t round_to_factors(std::span<float> values, int extreme, uint32_t* factors) {
  const uint16_t half = checked_f16(peak_of(values) / static_cast<float>(extreme));
  const float step = f16_to_f32(half);
  const auto lowest = static_cast<float>(std::min(extreme, 0));
  const auto highest = static_cast<float>(extreme < 0 ? -extreme - 1 : extreme);
  for (size_t i = 0; i < values.size(); ++i) {
    const float factor = round_even(std::clamp(values[i] * reciprocal(step), lowest, highest));
    factors[i] = static_cast<uint8_t>(static_cast<int>(factor));
    values[i] = step * factor;
  }
  return half;
}

void search_supers(Layout layout, std::span<const float> values, const auto& grid, auto fit_group,
                   UnpackedRow& out) {
  const size_t groups = kSuperGroup / layout.group;
  const int extreme = extreme_sub_scale(layout.scheme);
  for (size_t super = 0; super < values.size() / kSuperGroup; ++super) {
    const size_t first = super * groups;
    const auto group = [&](size_t g) {
      return values.subspan((first + g) * layout.group, layout.group);
    };
    std::array<float, kMostGroups> scales{};
    std::array<float, kMostGroups> drops{};
    for (size_t g = 0; g < groups; ++g) {
      const Fit fit = fit_group(group(g));
      scales[g] = fit.scale;
      drops[g] = fit.drop;
    }
    out.super_scales[super] =
        round_to_factors({scales.data(), groups}, extreme, &out.scales[first]);
    if (scheme_of(layout.scheme).offset != OffsetKind::None) {
      out.super_offsets[super] =
          round_to_factors({drops.data(), groups}, extreme, &out.offsets[first]);
    }
    for (size_t g = 0; g < groups; ++g) {
      set_codes(group(g), grid, {scales[g], drops[g]}, &out.codes[(first + g) * layout.group]);
    }
  }
}

template <size_t kCount>
std::array<float, kCount> steps_from(float first, float step) {
  std::array<float, kCount> result;
  for (size_t i = 0; i < kCount; ++i) result[i] = first + step * static_cast<float>(i);
  return result;
}

}  // namespace

int extreme_sub_scale(SchemeId scheme) {
  switch (scheme) {
    case SchemeId::Grid1S:
    case SchemeId::Grid1M: return 7;
    case SchemeId::Int3Super:
    case SchemeId::NlSuper: return -32;
    case SchemeId::Int4Super:
    case SchemeId::Int5Super: return 63;
    case SchemeId::Int6Super: return -128;
    default: return 15;
  }
}

void search_linear(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const EvenLevels grid(scheme_of(layout.scheme));
  const auto targets = steps_from<8>(grid.lowest - 0.875F, 0.25F);
  search_supers(
      layout, values, grid, [&](auto group) { return fit_scale(group, grid, targets); }, out);
}

void search_min_max(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const EvenLevels grid(scheme_of(layout.scheme));
  const auto targets = steps_from<16>(grid.highest - 0.8F, 0.125F);
  search_supers(
      layout, values, grid, [&](auto group) { return fit_scale_and_drop(group, grid, targets); },
      out);
}

void search_nonlinear(Layout layout, std::span<const float> values, UnpackedRow& out) {
  const TableLevels grid;
  auto targets = steps_from<16>(-134.0F, 1.0F);
  targets.back() = 127.0F;
  const auto fit_group = [&](auto group) { return fit_scale(group, grid, targets); };
  if (scheme_of(layout.scheme).has_supers()) {
    search_supers(layout, values, grid, fit_group, out);
    return;
  }
  for (size_t g = 0, at = 0; at < values.size(); ++g, at += layout.group) {
    const auto group = values.subspan(at, layout.group);
    out.scales[g] = checked_f16(fit_group(group).scale);
    set_codes(group, grid, {.scale = f16_to_f32(out.scales[g])}, &out.codes[at]);
  }
}

}  // namespace packdot
