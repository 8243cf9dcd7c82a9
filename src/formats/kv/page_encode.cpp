// Encoding with checks, and the choices that need a trial: lut fallback and adaptive segments.
#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "formats/kv/decode.h"
#include "formats/kv/encoders.h"
#include "formats/kv/page_data.h"
#include "formats/quantizers.h"

namespace packdot {
namespace {

using Page = std::shared_ptr<KvPageData>;

constexpr double kLeastNorm = 1e-6;

struct Errors {
  double mean;   ///< absolute, over the RMS of the page
  double token;  ///< the 95th percentile of the tokens' relative errors
};

/// The rows of `fitted` may be padded.
Errors errors_of(const PageShape& shape, std::span<const float> values,
                 std::span<const float> fitted) {
  const size_t cols = shape.head_size;
  const size_t width = fitted.size() / shape.tokens;
  double absolute = 0;
  double squares = 0;
  std::vector<double> relative(shape.tokens);
  for (size_t token = 0; token < relative.size(); ++token) {
    double row_squares = 0;
    double missed = 0;
    for (size_t col = 0; col < cols; ++col) {
      const double value = values[token * cols + col];
      const double error = value - fitted[token * width + col];
      absolute += std::abs(error);
      missed += error * error;
      row_squares += value * value;
    }
    squares += row_squares;
    relative[token] = std::sqrt(missed) / std::max(std::sqrt(row_squares), kLeastNorm);
  }
  std::ranges::sort(relative);
  const double place = 0.95 * (shape.tokens - 1);
  const auto count = static_cast<double>(values.size());
  return {absolute / count / std::max(std::sqrt(squares / count), kLeastNorm),
          std::lerp(relative[static_cast<size_t>(place)],
                    relative[static_cast<size_t>(std::ceil(place))], place - std::floor(place))};
}

void check_options(const PageEncodeOptions& options) {
  check(options.refine_steps >= 0, "encode: refine_steps must be at least 0, not {}",
        options.refine_steps);
  check(options.tanh_strength >= 1e-3F && options.tanh_strength <= 1e3F,
        "encode: tanh_strength must be 0.001 to 1000, not {}", options.tanh_strength);
  for (const auto& [name, value] : {std::pair("error_limit", options.error_limit),
                                    std::pair("token_error_limit", options.token_error_limit),
                                    std::pair("min_improvement", options.min_improvement)}) {
    check(value >= 0, "encode: {} must be at least 0, not {}", name, value);
  }
}

class PageEncoder {
 public:
  PageEncoder(std::span<const float> values, const PageEncodeOptions& options)
      : values_(values), options_(options) {}

  Page encode(const PageHeader& header) const {
    const PageMode mode = header.shape.format.mode;
    if (mode == PageMode::Lut && options_.fallback) return lut_or_affine(header);
    if (mode == PageMode::Sketch && options_.adaptive_segments) return fewest_segments(header);
    if (!kv::PageLayout(header.shape).shares_basis()) return exactly(header);
    const SharedBasis basis =
        options_.basis ? options_.basis : SharedBasis::fit(header.shape, values_);
    return exactly(kv::with_rank_of(basis, header), basis);
  }

  void add_statistics(KvPageData& page) const {
    const std::vector<float> rows = kv::summarize(page.layout, values_);
    page.stored = {DType::F16, page.layout.head_size, std::vector<std::byte>(2 * rows.size())};
    if (!kv::store_halves(rows, page.stored.bytes.data())) overflow("the statistics");
  }

 private:
  [[noreturn]] void overflow(std::string_view what) const {
    fail("encode: values as large as {} overflow f16 in {}", largest_magnitude(values_), what);
  }

  Page exactly(const PageHeader& header, const SharedBasis& basis = {},
               std::span<float> unrounded = {}) const {
    Page page = std::make_shared<KvPageData>(header, basis);
    const kv::Fitting fitting = {.refine_steps = options_.refine_steps,
                                 .tanh_strength = options_.tanh ? options_.tanh_strength : 0,
                                 .unrounded = unrounded,
                                 .center = options_.center,
                                 .unit_gain = options_.unit_gain,
                                 .shared_basis = page->view().shared_basis};
    if (!kv::encode_page(page->layout, values_, page->bytes.data(), fitting)) {
      overflow("a page of " + name_of(header.shape.format));
    }
    return page;
  }

  Page lut_or_affine(PageHeader header) const {
    const kv::PageLayout layout(header.shape);
    std::vector<float> fitted(static_cast<size_t>(layout.rows) * layout.padded_cols());
    Page page = exactly(header, {}, fitted);
    const Errors errors = errors_of(header.shape, values_, fitted);
    if (errors.mean <= options_.error_limit && errors.token <= options_.token_error_limit) {
      return page;
    }
    header.shape.format = layout.format;
    header.shape.format.mode = PageMode::Affine;
    header.labels.fallback_reason =
        errors.mean > options_.error_limit ? "error_limit" : "token_error_limit";
    return exactly(header);
  }

  Page fewest_segments(PageHeader header) const {
    const int most = kv::PageLayout(header.shape).format.segments;
    std::vector<float> decoded(values_.size());
    Page best;
    double least = 0;
    for (int segments = 1; segments < 2 * most; segments *= 2) {
      header.shape.format.segments = std::min(segments, most);
      const Page trial = exactly(header);
      kv::decode_page(trial->view(), decoded);
      const double error = errors_of(header.shape, values_, decoded).mean;
      if (!best || (least - error) / std::max(least, kLeastNorm) >= options_.min_improvement) {
        best = trial;
        least = error;
      }
    }
    return best;
  }

  std::span<const float> values_;
  const PageEncodeOptions& options_;
};

}  // namespace

SharedBasis SharedBasis::fit(const PageShape& shape, std::span<const float> keys) {
  if (!kv::PageLayout(shape).shares_basis()) {
    fail("fit: {} pages do not share a basis", name_of(shape.format));
  }
  const int64_t tokens = kv::checked_rows("fit", "the keys", keys, shape.head_size);
  PageShape fitted = shape;
  fitted.format.rank = static_cast<int>(std::min<int64_t>(shape.format.rank, tokens));
  const kv::PageLayout layout(fitted);
  return SharedBasis(std::make_shared<SharedBasisData>(
      SharedBasisData{{layout.groups, layout.format.rank, layout.format.group},
                      kv::fit_shared_basis(layout, keys)}));
}

KvPage KvPage::encode(const PageHeader& header, std::span<const float> values,
                      const PageEncodeOptions& options) {
  const kv::PageLayout layout(header.shape);
  kv::check_matrix("encode", "the values", values, layout.tokens, layout.head_size);
  check_options(options);
  const PageEncoder encoder(values, options);
  const Page page = encoder.encode(header);
  if (options.statistics) encoder.add_statistics(*page);
  return KvPage(page);
}

}  // namespace packdot
