#include "io/recipe.h"

#include <bit>
#include <charconv>
#include <optional>

#include "core/check.h"
#include "core/names.h"
#include "formats/catalog.h"
#include "io/gguf_types.h"
#include "io/input_file.h"

namespace packdot {
namespace {

/// Q4_K_M gives more bits to the matrices whose errors matter most.
class Mix {
 public:
  Mix() = default;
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
    const bool values = name.ends_with(".attn_v.weight");
    if (!name.starts_with("blk.") || !(values || name.ends_with(".ffn_down.weight"))) {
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

Recipe::Recipe(std::string_view type) : mixed_(lower_case(type) == "q4_k_m") {
  try {
    if (!mixed_) format_ = parse_format(type);
  } catch (const Error& error) {
    fail("{}; or the mix q4_k_m", error.what());
  }
}

Checkpoint Recipe::apply(const Checkpoint& source, const Producer& produce, int group) const {
  Checkpoint result{source.metadata};
  result.metadata.set(gguf::kVersionKey, uint32_t{2});
  result.metadata.erase("general.file_type");
  if (!std::has_single_bit<uint64_t>(gguf::alignment(source.metadata))) {
    result.metadata.erase("general.alignment");  // llama.cpp would refuse it
  }
  if (const auto label = file_type(format_, mixed_))
    result.metadata.set("general.file_type", *label);

  const Mix mix = mixed_ ? Mix(source) : Mix();
  for (const CheckpointTensor& tensor : source.tensors) {
    const Format wanted = mixed_ ? mix.format_of(tensor.name) : format_;
    const Format format =
        tensor.shape.size() < 2 ? Format::F32 : fitted_format(wanted, tensor.shape.back());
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
  return result;
}

}  // namespace packdot
