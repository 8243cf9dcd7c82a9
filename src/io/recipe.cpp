#include "io/recipe.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <optional>
#include <regex>

#include "core/check.h"
#include "core/names.h"
#include "families/tensor_table.h"
#include "formats/codec.h"
#include "io/gguf_types.h"
#include "io/input_file.h"

namespace packdot {
namespace {

Format with_blocks_of_32(Format format) {
  switch (format) {
    case Format::Q4_K: return Format::Q5_0;
    case Format::Q5_K: return Format::Q5_1;
    case Format::Q6_K:
    case Format::Q8_K: return Format::Q8_0;
    default:
      return format == Format::IQ4_XS || format_info(format).read_only ? Format::IQ4_NL
                                                                       : Format::Q4_0;
  }
}

/// Whether a tensor of this type would gain nothing from a wider one than `format`.
bool is_as_narrow(std::string_view type, Format format) {
  const std::optional<Format> stored = known_format(type);
  return stored && (stored == format || (is_low_bit(format) && is_low_bit(*stored)));
}

/// The matrices whose rows are not whole blocks of their type.
class Fallbacks {
 public:
  void count(const CheckpointTensor& tensor, Format wanted, Format given) {
    const auto weights = static_cast<double>(element_count(tensor.shape));
    all_weights_ += weights;
    if (given == wanted) return;
    Tally& tally = tallies_[{wanted, given}];
    ++tally.matrices;
    tally.weights += weights;
  }

  void report() const {
    std::string text;
    for (const auto& [formats, tally] : tallies_) {
      text += fmt::format("{}{} from {} to {} ({:.0f}% of the weights)", text.empty() ? "" : ", ",
                          tally.matrices, format_info(formats.first).name,
                          format_info(formats.second).name, 100 * tally.weights / all_weights_);
    }
    if (!text.empty()) warn("matrices whose rows are not whole blocks fall back: {}", text);
  }

 private:
  struct Tally {
    int matrices = 0;
    double weights = 0;
  };

  std::map<std::pair<Format, Format>, Tally> tallies_;
  double all_weights_ = 0;
};

/// The formats that QuantizeOptions::tensor_types asks for.
class Overrides {
 public:
  explicit Overrides(const std::vector<std::string>& rules) {
    for (const std::string& text : rules) {
      const size_t equals = text.rfind('=');
      check(equals != std::string::npos && equals > 0,
            "a tensor's type must be given as PATTERN=FORMAT, not '{}'", text);
      try {
        rules_.push_back(
            {text, std::regex(text.substr(0, equals)), parse_format(text.substr(equals + 1))});
      } catch (const std::regex_error&) {
        fail("'{}' is not a regular expression", text.substr(0, equals));
      }
    }
  }

  std::optional<Format> format_of(const std::string& tensor) {
    std::optional<Format> first;
    for (Rule& rule : rules_) {
      if (!std::regex_search(tensor, rule.pattern)) continue;
      rule.matched = true;
      if (!first) first = rule.format;
    }
    return first;
  }

  void check_all_matched() const {
    for (const Rule& rule : rules_)
      check(rule.matched,
            "'{}' matches no matrix that is quantised; `packdot inspect` lists their names",
            rule.text);
  }

 private:
  struct Rule {
    std::string text;
    std::regex pattern;
    Format format;
    bool matched = false;
  };

  std::vector<Rule> rules_;
};

}  // namespace

Format fitted_format(Format format, int64_t cols) {
  if (cols % format_info(format).block_elements == 0) return format;
  return cols % 32 == 0 ? with_blocks_of_32(format) : Format::F16;
}

bool is_low_bit(Format format) {
  const PackedMatrix like = new_matrix(format, 1, kSuperGroup, QuantizeOptions().group);
  const SchemeId scheme = codec_of(format).storage.layout(like).scheme;
  return scheme == SchemeId::Sign || scheme == SchemeId::Int2;
}

void check_trained_for(const PackedMatrix& weights, Format format) {
  // Weights that were trained for it lose nothing, and normal ones 60 to 80%.
  constexpr double kMostError = 0.25;
  constexpr int64_t kSampleRows = 32;
  if (!is_low_bit(format) || weights.format == format) return;
  std::vector<int64_t> rows(std::min(weights.rows, kSampleRows));
  for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = i * weights.rows / std::ssize(rows);
  const PackedMatrix sample = gather_rows(weights, rows, 1);
  const std::vector<float> exact = dequantize(sample);
  const std::vector<float> rounded = dequantize(quantize(sample, format, {.threads = 1}));
  double lost = 0;
  double energy = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    lost += std::pow(double{rounded[i]} - exact[i], 2);
    energy += std::pow(double{exact[i]}, 2);
  }
  check(lost <= kMostError * kMostError * energy,
        "it was not trained for {}, which would be {:.0f}% off and ruin the model: choose a wider "
        "type, or insist with --force",
        format_info(format).name, 100 * std::sqrt(lost / energy));
}

bool is_quantised(const CheckpointTensor& tensor) {
  const RoleInfo* role = role_named(tensor.name);
  return tensor.shape.size() >= 2 && !is_bias(tensor.name) &&
         (role == nullptr || !role->stays_exact());
}

std::vector<std::optional<Format>> overridden_formats(const Checkpoint& model,
                                                      const std::vector<std::string>& rules) {
  Overrides overrides(rules);
  std::vector<std::optional<Format>> formats;
  formats.reserve(model.tensors.size());
  for (const CheckpointTensor& tensor : model.tensors)
    formats.push_back(is_quantised(tensor) ? overrides.format_of(tensor.name) : std::nullopt);
  overrides.check_all_matched();
  return formats;
}

Recipe::Recipe(std::string_view type, QuantizeOptions options, bool weighted)
    : options_(std::move(options)), weighted_(weighted) {
  std::string names;
  for (const Mix& mix : all_mixes()) {
    if (mix.name == lower_case(type)) mix_ = &mix;
    names.append(names.empty() ? "" : ", ").append(mix.name);
  }
  try {
    format_ = mix_ != nullptr ? mix_->format : parse_format(type);
  } catch (const Error& error) {
    fail("{}; the mixes are {}", error.what(), names);
  }
}

/// Models that are trained for few bits often keep these two in floats. And NVFP4 and FP8 need a
/// `.scale` tensor, which llama.cpp does not take for an embedding.
bool Recipe::widens_tables() const {
  return is_low_bit(format_) || format_ == Format::NVFP4 || is_plain_fp8(format_);
}

bool Recipe::mixes() const { return mix_ != nullptr || widens_tables(); }

Format Recipe::wanted_for(const CheckpointTensor& tensor, const MixRules& rules) const {
  if (options_.pure) return format_;
  if (const auto own = rules.published_format(format_, tensor)) return *own;
  if (mix_ != nullptr) return rules.format_of(*mix_, tensor.name);
  if (!widens_tables() || !is_table(tensor.name) || is_as_narrow(tensor.type, format_))
    return format_;
  return is_plain_fp8(format_)        ? Format::Q8_0
         : rules.is_head(tensor.name) ? Format::Q6_K
                                      : Format::Q4_K;
}

Checkpoint Recipe::apply(const Checkpoint& source, const Producer& produce) const {
  Checkpoint result{.metadata = source.metadata, .inputs = source.inputs};
  result.metadata.set(gguf::kVersionKey, uint32_t{2});
  result.metadata.erase("general.file_type");
  if (!std::has_single_bit<uint64_t>(gguf::alignment(source.metadata))) {
    result.metadata.erase("general.alignment");  // llama.cpp would refuse it
  }

  const MixRules rules(source, weighted_);
  const auto overridden = overridden_formats(source, options_.tensor_types);
  bool is_the_mix = mix_ != nullptr && !options_.pure;
  std::map<Format, int64_t> weights;
  Fallbacks fallbacks;
  for (const CheckpointTensor& tensor : source.tensors) {
    Format format = Format::F32;
    if (is_quantised(tensor)) {
      const Format usual = wanted_for(tensor, rules);
      const Format wanted = overridden[result.tensors.size()].value_or(usual);
      format = fitted_format(wanted, tensor.shape.back());
      fallbacks.count(tensor, wanted, format);
      // llama.cpp's labels, too, say nothing of the embedding and the head.
      if (!is_table(tensor.name)) {
        is_the_mix = is_the_mix && wanted == usual;
        weights[format] += element_count(tensor.shape);
      }
    }
    const uint64_t nbytes = about("tensor " + tensor.name, [&] {
      const PackedSizes sizes = packed_sizes({.format = format,
                                              .rows = row_count(tensor.shape),
                                              .cols = row_length(tensor.shape),
                                              .group = options_.group});
      return sizes.data + sizes.scales + sizes.zeros;
    });
    result.tensors.push_back({tensor.name, tensor.shape, std::string(format_info(format).name),
                              nbytes, [=] { return produce(tensor, format); }});
  }
  fallbacks.report();
  const auto most =
      std::ranges::max_element(weights, {}, [](const auto& each) { return each.second; });
  const auto label = is_the_mix ? static_cast<uint32_t>(mix_->id)
                                : file_type_of(weights.empty() ? format_ : most->first);
  if (label) result.metadata.set("general.file_type", *label);
  return result;
}

}  // namespace packdot
