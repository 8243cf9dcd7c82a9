#include "io/recipe.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>

#include "core/check.h"
#include "core/names.h"
#include "families/tensor_table.h"
#include "formats/codec.h"
#include "io/gguf_types.h"
#include "io/input_file.h"

namespace packdot {
namespace {

/// Q4_K_M gives more bits to the matrices whose errors matter most.
class Mix {
 public:
  explicit Mix(const Checkpoint& model) : tied_(model.find("output.weight") == nullptr) {
    const std::string architecture = model.metadata.text("general.architecture").value_or("");
    const auto setting = [&](const char* key) {
      return model.metadata.integer(architecture + key);
    };
    layers_ = static_cast<int32_t>(setting(".block_count").value_or(0));
    const int64_t heads = setting(".attention.head_count").value_or(0);
    llama_70b_ = architecture == "llama" && layers_ == 80 &&
                 setting(".attention.head_count_kv").value_or(heads) != heads;
  }

  Format format_of(std::string_view name) const {
    if (name == (tied_ ? "token_embd.weight" : "output.weight")) return Format::Q6_K;
    const auto is = [info = role_named(name)](TensorRole role) {
      return info != nullptr && info->role == role;
    };
    const bool values = is(TensorRole::Value);
    if (!name.starts_with("blk.") || !(values || is(TensorRole::Down) ||
                                       is(TensorRole::ExpertDowns) || is(TensorRole::SharedDown))) {
      return Format::Q4_K;
    }
    int64_t layer = 0;
    std::from_chars(name.data() + 4, name.data() + name.size(), layer);
    if (layer < layers_ / 8 || layer >= 7 * layers_ / 8 || (layer - layers_ / 8) % 3 == 2) {
      return Format::Q6_K;
    }
    return values && llama_70b_ ? Format::Q5_K : Format::Q4_K;
  }

 private:
  bool tied_ = false;
  bool llama_70b_ = false;
  int64_t layers_ = 0;
};

Format with_blocks_of_32(Format format) {
  switch (format) {
    case Format::Q4_K: return Format::Q5_0;
    case Format::Q5_K: return Format::Q5_1;
    case Format::Q6_K:
    case Format::Q8_K: return Format::Q8_0;
    case Format::IQ4_XS: return Format::IQ4_NL;
    default: return Format::Q4_0;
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

/// llama.cpp's label for a file that is mostly of one format.
std::optional<uint32_t> file_type(Format format, bool mixed) {
  switch (format) {
    case Format::F32: return 0;
    case Format::F16: return 1;
    case Format::Q4_0: return 2;
    case Format::Q4_1: return 3;
    case Format::Q8_0: return 7;
    case Format::Q5_0: return 8;
    case Format::Q5_1: return 9;
    case Format::Q2_K: return 10;
    case Format::Q3_K: return 11;
    case Format::Q4_K: return mixed ? 15 : 14;
    case Format::Q5_K: return 16;
    case Format::Q6_K: return 18;
    case Format::IQ4_NL: return 25;
    case Format::IQ4_XS: return 30;
    case Format::BF16: return 32;
    case Format::TQ1_0: return 36;
    case Format::TQ2_0: return 37;
    case Format::MXFP4: return 38;
    case Format::NVFP4: return 39;
    case Format::Q1_0: return 40;
    case Format::Q2_0: return 41;
    default: return std::nullopt;
  }
}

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

Recipe::Recipe(std::string_view type, bool pure)
    : mixed_(lower_case(type) == "q4_k_m"), pure_(pure) {
  try {
    if (!mixed_) format_ = parse_format(type);
  } catch (const Error& error) {
    fail("{}; or the mix q4_k_m", error.what());
  }
}

/// Models that are trained for few bits often keep these two in floats. And NVFP4 needs a `.scale`
/// tensor, which llama.cpp does not take for an embedding.
bool Recipe::widens_tables() const { return is_low_bit(format_) || format_ == Format::NVFP4; }

bool Recipe::mixes() const { return mixed_ || widens_tables(); }

Checkpoint Recipe::apply(const Checkpoint& source, const Producer& produce, int group) const {
  const bool mixed = mixed_ && !pure_;
  Checkpoint result{.metadata = source.metadata, .inputs = source.inputs};
  result.metadata.set(gguf::kVersionKey, uint32_t{2});
  result.metadata.erase("general.file_type");
  if (!std::has_single_bit<uint64_t>(gguf::alignment(source.metadata))) {
    result.metadata.erase("general.alignment");  // llama.cpp would refuse it
  }
  if (const auto label = file_type(format_, mixed))
    result.metadata.set("general.file_type", *label);

  const Mix mix(source);
  const auto wanted_for = [&](const CheckpointTensor& tensor) {
    const bool widened =
        !pure_ && widens_tables() && is_table(tensor.name) && !is_as_narrow(tensor.type, format_);
    return mixed || widened ? mix.format_of(tensor.name) : format_;
  };
  Fallbacks fallbacks;
  for (const CheckpointTensor& tensor : source.tensors) {
    Format format = Format::F32;
    const RoleInfo* role = role_named(tensor.name);
    if (tensor.shape.size() >= 2 && (role == nullptr || !role->stays_exact())) {
      const Format wanted = wanted_for(tensor);
      format = fitted_format(wanted, tensor.shape.back());
      fallbacks.count(tensor, wanted, format);
    }
    const uint64_t nbytes = about("tensor " + tensor.name, [&] {
      const PackedSizes sizes = packed_sizes({.format = format,
                                              .rows = row_count(tensor.shape),
                                              .cols = row_length(tensor.shape),
                                              .group = group});
      return sizes.data + sizes.scales + sizes.zeros;
    });
    result.tensors.push_back({tensor.name, tensor.shape, std::string(format_info(format).name),
                              nbytes, [=] { return produce(tensor, format); }});
  }
  fallbacks.report();
  return result;
}

}  // namespace packdot
