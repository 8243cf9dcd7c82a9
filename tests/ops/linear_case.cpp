#include "ops/linear_case.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "core/check.h"
#include "core/floats.h"
#include "core/math.h"
#include "formats/unpack.h"

namespace packdot {
namespace {

/// Sizes are averaged over this many columns, which makes a bound far cheaper than the product.
constexpr int64_t kRun = 32;

double square(double value) { return value * value; }

/// Points one of a matrix's arrays at new random values.
void replace(PackedMatrix& matrix, std::span<const std::byte>& array, DType type, double low,
             double high) {
  Random random(matrix.rows);
  const int64_t count = matrix.rows * ceil_div(matrix.cols, matrix.group);
  using Owner = std::pair<std::vector<std::byte>, std::shared_ptr<const void>>;
  const auto owner = std::make_shared<Owner>(count * size_of(type), matrix.owner);
  for (int64_t i = 0; i < count; ++i) {
    store_float(owner->first.data(), type, i, static_cast<float>(uniform(random, low, high)));
  }
  array = owner->first;
  matrix.owner = owner;
}

/// What the error of a product depends on, for one run of activations.
struct ActivationRun {
  double energy = 0;     ///< Σ x²
  double int8 = 0;       ///< Σ of the variance of rounding to int8
  double near_ties = 0;  ///< the same, counting only values that f32 noise could tip over
};

/// `group` activations share a scale.
std::vector<ActivationRun> activation_runs(const Array& x, int64_t m, int64_t group) {
  double step = 0;
  std::vector<ActivationRun> runs(ceil_div(x.cols, kRun));
  for (int64_t k = 0; k < x.cols; ++k) {
    if (k % group == 0) {
      step = 0;
      for (int64_t j = k; j < std::min(k + group, x.cols); ++j) {
        step = std::max(step, std::abs(x.at(m, j)) / 127);
      }
    }
    const double value = std::abs(x.at(m, k));
    if (value == 0) continue;
    ActivationRun& run = runs[k / kRun];
    run.energy += square(value);
    run.int8 += square(step) / 12;
    if (std::abs(std::fmod(value / step, 1) - 0.5) < 1e-4) run.near_ties += square(step) / 2;
  }
  return runs;
}

/// Kernels sum offsets apart from codes, so errors follow the offsets too. The weights of a whole
/// run show their size, but the few that end a row may all be zero. This is the offset of those.
double offset_of_short_run(const PackedMatrix& part, int64_t row) {
  if (scheme_of(layout_of(part).scheme).offset == OffsetKind::None) return 0;
  const RowSource source({part});
  UnpackedRow unpacked(source.layout(), part.cols);
  source.unpack(row, unpacked);
  std::ranges::fill(unpacked.codes, 0);
  std::vector<float> offsets(part.cols);
  decode_row(source.layout(), unpacked, offsets);
  return offsets.back();
}

/// The variance that each unit of an ActivationRun's fields adds to a product with some weights.
ActivationRun sensitivity(std::span<const float> weights, double offset, double row_peak,
                          const PackedMatrix& part, Precision precision, const LinearCase& test) {
  double mean = 0;
  double peak = square(offset);
  for (const float weight : weights) {
    mean += square(weight) / static_cast<double>(weights.size());
    peak = std::max(peak, square(weight));
  }
  const double summation = rounding_noise(DType::F32) * (8 + std::sqrt(part.cols));
  ActivationRun result = {.energy = square(summation) * std::max(mean, square(offset))};
  if (test.exact) return result;

  const bool f16 = part.format == Format::F32 || part.format == Format::F16;
  const bool dense = f16 || part.format == Format::BF16;
  const bool integers = scheme_of(layout_of(part).scheme).has_integer_levels();
  const bool w8a8 = part.format == Format::W8A8;
  if (w8a8 || test.activations == Activations::Int8Groups ||
      test.activations == Activations::Int8Rows) {
    result.near_ties = mean;  // the reference rounds the activations too
  } else if (precision.int8_activations && integers && test.activations != Activations::Floats) {
    result.int8 = mean;
  }
  if (test.folded) {
    if (test.activations == Activations::Int8Allowed) result.int8 = mean;
    result.energy += square(row_peak / 127) / 12;
    return result;
  }
  if (precision.fp8_activations && part.format == Format::W8A8_FP8)
    result.energy += square(16 * rounding_noise(DType::BF16)) * mean;  // four bits fewer
  if (precision.half_operands && !w8a8) {
    // An offset, and the scaled code that cancels it, can be as large as the largest weight.
    result.energy += square(rounding_noise(f16 ? DType::F16 : DType::BF16)) *
                     (dense ? 2 * mean : 3 * mean + 2 * peak);
  }
  return result;
}

/// The error allowed in each element of x · weightsᵀ.
Array product_bounds(const Array& x, const LinearCase& test, int64_t outputs, Precision precision) {
  std::vector<std::vector<ActivationRun>> rows;
  const int64_t group = test.activations == Activations::Int8Groups                   ? 16
                        : test.folded && test.activations == Activations::Int8Allowed ? 128
                                                                                      : x.cols;
  for (int64_t m = 0; m < x.rows; ++m) rows.push_back(activation_runs(x, m, group));
  Array bounds = Array::poison(DType::F32, x.rows, outputs);
  std::vector<float> weights(x.cols);
  std::vector<ActivationRun> factors(ceil_div(x.cols, kRun));
  int64_t n = 0;
  for (const PackedMatrix& part : test.parts) {
    for (int64_t row = 0; row < part.rows; ++row, ++n) {
      dequantize_row(part, row, weights);
      const auto [least, most] = std::ranges::minmax(weights);
      const double row_peak = std::max(-least, most);
      for (int64_t k = 0; k < x.cols; k += kRun) {
        const auto run = std::span(weights).subspan(k, std::min(kRun, x.cols - k));
        const double offset = std::ssize(run) < kRun ? offset_of_short_run(part, row) : 0;
        factors[k / kRun] = sensitivity(run, offset, row_peak, part, precision, test);
      }
      for (int64_t m = 0; m < x.rows; ++m) {
        double variance = 0;
        for (size_t i = 0; i < factors.size(); ++i) {
          variance += factors[i].energy * rows[m][i].energy + factors[i].int8 * rows[m][i].int8 +
                      factors[i].near_ties * rows[m][i].near_ties;
        }
        bounds.at(m, n) = kSigmas * std::sqrt(variance);
      }
    }
  }
  return bounds;
}

/// The operands that a case leaves to chance. Absent ones are empty.
struct Extras {
  Extras(const LinearCase& test, int64_t n) : outputs(test.swiglu ? n / 2 : n) {
    Random random(n);
    if (test.norm) norm = Array::random(random, test.vectors, 1, test.x.cols, 0.5, 4);
    if (test.bias) bias = Array::random(random, test.vectors, 1, n);
    if (test.gate) gate = Array::random(random, test.vectors, 1, outputs, -2, 2);
    if (test.residual != Residual::None) {
      const DType type = test.residual == Residual::InPlace ? test.output : test.vectors;
      residual = Array::random(random, type, test.x.rows, outputs);
    }
    if (test.modulation) {
      shift = Array::random(random, test.vectors, 1, test.x.cols);
      scale = Array::random(random, test.vectors, 1, test.x.cols, -2, 2);
    }
  }

  static constexpr float kEps = 1e-2F;  // large enough to be missed if it is left out
  int64_t outputs;
  Array norm, bias, gate, residual, shift, scale;
};

/// Carries the product's bounds through the epilogue.
Array output_bounds(const LinearCase& test, const Extras& extras, int64_t n, Precision precision) {
  const Device& reference = reference_device();
  Stage stage(reference);
  const Norm norm = {stage.in(extras.norm), Extras::kEps};
  Tensor x = stage.in(test.x);
  if (test.norm) {
    const Tensor normed = stage.out(Array::poison(DType::F32, x.rows, x.cols));
    reference.run(RmsNorm{x, normed, norm});
    x = normed;
  }
  if (test.modulation || test.rotation > 0) {
    std::vector<float> identity(x.cols * x.cols);
    for (int64_t k = 0; k < x.cols; ++k) identity[k * x.cols + k] = 1;
    const Tensor prepared = stage.out(Array::poison(DType::F32, x.rows, x.cols));
    reference.run(
        Linear{.x = x,
               .weights = reference.load(quantize(identity, x.cols, x.cols, Format::F32)),
               .y = prepared,
               .modulation = {stage.in(extras.shift), stage.in(extras.scale), Extras::kEps},
               .rotation = test.rotation,
               .signs = stage.in(test.signs)});
    x = prepared;
  }
  const Array product = product_bounds(stage.read(x), test, n, precision);
  const Tensor sums = stage.out(Array::poison(DType::F32, x.rows, n));
  if (test.swiglu) {
    reference.run(Linear{x, reference.load(test.parts), sums, {}, stage.in(extras.bias)});
  }
  const Array t = stage.read(sums);

  constexpr double kAddition = 0x1p-22;
  const auto sum_bound = [&](int64_t m, int64_t col) {
    return product.at(m, col) + (test.bias ? kAddition * std::abs(extras.bias.at(0, col)) : 0);
  };
  return Array::of(DType::F32, x.rows, extras.outputs, [&](int64_t m, int64_t col) {
    double bound = sum_bound(m, col);
    if (test.swiglu) {
      const int64_t up = extras.outputs + col;
      bound =
          activation_bound(test.activation, {t.at(m, col), bound}, {t.at(m, up), sum_bound(m, up)});
    }
    if (test.gate) bound *= std::abs(extras.gate.at(0, col));
    if (test.residual != Residual::None) bound += kAddition * std::abs(extras.residual.at(m, col));
    return bound;
  });
}

int64_t rows_of(std::span<const PackedMatrix> parts) {
  int64_t rows = 0;
  for (const PackedMatrix& part : parts) rows += part.rows;
  return rows;
}

std::string summary(const LinearCase& test) {
  std::string text = fmt::format("M {} K {} N", test.x.rows, test.x.cols);
  for (const PackedMatrix& part : test.parts) {
    text += fmt::format(" {} {}", part.rows, format_info(part.format).name);
  }
  return text + fmt::format(", {} to {}, placing {}, residual {}, {} rows a call{}{}{}{}",
                            name_of(test.x.type), name_of(test.output),
                            static_cast<int>(test.placing), static_cast<int>(test.residual),
                            test.rows_per_call > 0 ? test.rows_per_call : test.x.rows,
                            test.norm ? ", norm" : "", test.bias ? ", bias" : "",
                            test.swiglu ? ", swiglu" : "", test.gate ? ", gate" : "");
}

}  // namespace

int64_t WeightKind::fit(int64_t cols) const {
  return round_up(cols, format_info(format).block_elements);
}

PackedMatrix WeightKind::random(int64_t rows, int64_t cols, uint64_t seed) const {
  PackedMatrix matrix = random_matrix(format, rows, fit(cols), seed, {.group = group});
  matrix.transposed = transposed;
  matrix.multiplier = multiplier;
  if (scale_type != DType::F16) {
    matrix.scale_type = scale_type;
    replace(matrix, matrix.scales, scale_type, -0.005, 0.005);
  }
  if (zero_type != DType::U8) {
    matrix.zero_type = zero_type;
    replace(matrix, matrix.zeros, zero_type, 5, 10);
  }
  if (default_zeros) matrix.zeros = {};
  return matrix;
}

std::vector<WeightKind> weight_kinds() {
  std::vector<WeightKind> kinds;
  for (const FormatInfo& info : all_formats())
    kinds.push_back({std::string(info.name), info.format});
  const std::vector<WeightKind> variants = {
      {.name = "f32_transposed", .format = Format::F32, .transposed = true},
      {.name = "f16_transposed", .format = Format::F16, .transposed = true},
      {.name = "bf16_multiplier", .format = Format::BF16, .multiplier = -0.37F},
      {.name = "nvfp4_multiplier", .format = Format::NVFP4, .multiplier = 1.7F},
      {.name = "w8a8_multiplier", .format = Format::W8A8, .multiplier = 0.6F},
      {.name = "q4_zp_g16", .format = Format::Q4_ZP, .group = 16},
      {.name = "q4_zp_g512_no_zeros", .format = Format::Q4_ZP, .group = 512, .default_zeros = true},
      {.name = "q4_zp_g64_f32", .format = Format::Q4_ZP, .group = 64, .scale_type = DType::F32},
      {.name = "q4_zp_f16_zeros", .format = Format::Q4_ZP, .zero_type = DType::F16},
      {.name = "q4_zp_g128_f32_zeros",
       .format = Format::Q4_ZP,
       .group = 128,
       .scale_type = DType::F32,
       .zero_type = DType::F32},
      {.name = "q4_zp_bf16", .format = Format::Q4_ZP, .scale_type = DType::BF16},
      {.name = "q8_zp_g128_bf16", .format = Format::Q8_ZP, .group = 128, .scale_type = DType::BF16},
      {.name = "q1_affine_g128", .format = Format::Q1_AFFINE, .group = 128},
      {.name = "f8_groups_g128",
       .format = Format::F8_GROUPS,
       .group = 128,
       .scale_type = DType::F32},
      {.name = "q4_zp_t_g128", .format = Format::Q4_ZP_T, .group = 128},
  };
  kinds.insert(kinds.end(), variants.begin(), variants.end());
  return kinds;
}

Array activations(DType type, int64_t rows, int64_t cols) {
  Random random(rows * cols);
  double size = 0;
  return Array::of(type, rows, cols, [&](int64_t /*row*/, int64_t col) {
    if (col % kRun == 0) size = uniform(random, 3, 8);
    return uniform(random, -size, size);
  });
}

double activation_bound(Activation activation, Bounded gate, Bounded up) {
  // The gate's function has at most this slope, its size is below its argument's, and exp is good
  // to 2^-19.
  const double slope = activation == Activation::GeluTanh ? 1.13 : 1.1;
  const bool clamped = activation == Activation::Clamped;
  const double g = std::abs(clamped ? std::min(gate.value, 7.0) : gate.value);
  const double u = clamped ? std::min(std::abs(up.value), 7.0) + 1 : std::abs(up.value);
  return slope * gate.bound * (u + up.bound) + g * (up.bound + 0x1p-19 * u);
}

Array linear_bounds(const LinearCase& test, Precision precision) {
  const int64_t n = rows_of(test.parts);
  return output_bounds(test, Extras(test, n), n, precision);
}

Array transposed_bounds(const Array& x, const PackedMatrix& weights, Precision precision) {
  const Scheme& scheme = scheme_of(layout_of(weights).scheme);
  const bool f16 = weights.format == Format::F32 || weights.format == Format::F16;
  const double summation = rounding_noise(DType::F32) * (8 + std::sqrt(weights.rows));
  const double half = precision.half_operands ? rounding_noise(f16 ? DType::F16 : DType::BF16) : 0;
  Array bounds = Array::of(DType::F32, x.rows, weights.cols, [](int64_t, int64_t) { return 0; });
  std::vector<float> row(weights.cols);
  std::vector<double> factors(weights.cols);
  for (int64_t n = 0; n < weights.rows; ++n) {
    dequantize_row(weights, n, row);
    for (int64_t first = 0; first < weights.cols; first += kRun) {
      const auto run = std::span(row).subspan(first, std::min(kRun, weights.cols - first));
      double peak = std::ssize(run) < kRun ? square(offset_of_short_run(weights, n)) : 0;
      for (const float weight : run) peak = std::max(peak, square(weight));
      for (int64_t k = first; k < first + std::ssize(run); ++k) {
        // As in `sensitivity`. Without group scales, only x and the weight itself are rounded.
        const double size =
            scheme.scale == ScaleKind::None ? 2 * square(row[k]) : 3 * square(row[k]) + 2 * peak;
        factors[k] = (square(summation) + square(half)) * size;
      }
    }
    for (int64_t m = 0; m < x.rows; ++m) {
      const double energy = square(x.at(m, n));
      for (int64_t k = 0; k < weights.cols; ++k) bounds.at(m, k) += energy * factors[k];
    }
  }
  for (double& variance : bounds.values) variance = kSigmas * std::sqrt(variance);
  return bounds;
}

void expect_linear(const Device& device, const LinearCase& test) {
  SCOPED_TRACE(fmt::format("{}, activation {}", summary(test), static_cast<int>(test.activation)));
  const int64_t n = rows_of(test.parts);
  const int64_t rows = test.x.rows;
  const Extras extras(test, n);
  const Array bounds = output_bounds(test, extras, n, Precision::of(device));
  const bool in_place = test.residual == Residual::InPlace;
  const Array initial =
      in_place ? extras.residual : Array::poison(test.output, rows, extras.outputs);

  expect_matches_reference(device, [&](Stage& stage) {
    Linear whole = {.x = stage.in(test.x, test.placing),
                    .weights = stage.device().load(test.parts),
                    .y = stage.out(initial, test.placing,
                                   [&](int64_t m, int64_t col) { return bounds.at(m, col); }),
                    .norm = {stage.in(extras.norm, test.placing), Extras::kEps},
                    .bias = stage.in(extras.bias, test.placing),
                    .swiglu = test.swiglu,
                    .gate = stage.in(extras.gate, test.placing),
                    .modulation = {stage.in(extras.shift, test.placing),
                                   stage.in(extras.scale, test.placing), Extras::kEps},
                    .activations = test.activations,
                    .rotation = test.rotation,
                    .signs = stage.in(test.signs, test.placing),
                    .activation = test.activation};
    whole.residual = in_place ? whole.y : stage.in(extras.residual, test.placing);

    std::vector<Op> calls;
    const int64_t step = test.rows_per_call > 0 ? test.rows_per_call : rows;
    for (int64_t first = 0; first < rows; first += step) {
      Linear call = whole;
      for (Tensor* tensor : {&call.x, &call.y, &call.residual}) {
        if (*tensor) *tensor = tensor->slice_rows(first, std::min(step, rows - first));
      }
      calls.emplace_back(call);
    }
    return calls;
  });
}

}  // namespace packdot
