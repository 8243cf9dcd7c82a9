#include "models/flux/linear_type.h"

#include <algorithm>
#include <array>

#include "core/names.h"
#include "io/input_file.h"
#include "packdot/quantize.h"

namespace packdot {
namespace flux {
namespace {

constexpr std::string_view kUnquantized = "bf16";

struct FourBitMode {
  std::string_view name;
  Activations activations;
};

constexpr FourBitMode kFourBitModes[] = {{"w4a16", Activations::Floats},
                                         {"w4a8", Activations::Int8Groups},
                                         {"w4a8_row", Activations::Int8Rows},
                                         {"q4_zp", Activations::Fastest}};

const FourBitMode* four_bit_mode(std::string_view name) {
  const auto* mode = std::ranges::find(kFourBitModes, name, &FourBitMode::name);
  return mode == std::end(kFourBitModes) ? nullptr : mode;
}

/// In the order of LinearGroup.
std::array<const std::string*, 6> by_group(const LinearTypes& types) {
  return {&types.double_blocks, &types.single_qkv,   &types.single_mlp,
          &types.single_output, &types.conditioning, &types.ends};
}

std::string name_for(const LinearTypes& types, LinearGroup group, const CheckpointTensor& stored) {
  if (const std::string& own = *by_group(types)[static_cast<size_t>(group)]; !own.empty())
    return own;
  const bool in_block = group < LinearGroup::Conditioning;
  if (in_block && !types.blocks.empty()) return types.blocks;
  if (is_float_type(stored.type)) return in_block ? "w8a8" : stored.type;
  if (stored.type != format_info(Format::Q4_ZP_T).name) return stored.type;
  // A bundle runs as its makers run it, except that the small layers keep 16-bit activations.
  return group == LinearGroup::Double || group == LinearGroup::SingleOutput ? "w8a8" : "w4a16";
}

void check_type(const std::string& name) {
  if (name.empty() || four_bit_mode(lower_case(name))) return;
  try {
    main_format(name);
  } catch (const Error& error) {
    fail("{}; or w4a16, w4a8 or w4a8_row", error.what());
  }
}

}  // namespace

void check_types(const DenoiserOptions& options) {
  check_linear_types(options.types);
  check(options.quantize.tensor_types.empty() && options.quantize.imatrix.empty(),
        "an image model takes no tensor_types or imatrix as it loads: quantise its files first");
}

LinearType linear_type(const LinearTypes& types, LinearGroup group,
                       const CheckpointTensor& stored) {
  const std::string name = lower_case(name_for(types, group, stored));
  const Format format = parse_format(stored.type);
  if (name == kUnquantized && is_float_type(stored.type)) return {format};
  if (const FourBitMode* mode = four_bit_mode(name)) {
    return {format == Format::Q4_ZP_T ? format : Format::Q4_ZP, mode->activations};
  }
  return {fitted_format(main_format(name), stored.shape[1])};
}

std::string text_encoder_type(const std::string& asked, const LinearTypes& types,
                              bool stored_as_floats) {
  check_type(asked);
  if (asked.empty() && !stored_as_floats) return {};
  const std::string name = lower_case(asked.empty() ? types.blocks : asked);
  if (name == kUnquantized && stored_as_floats) return {};
  // A language model's few huge activations would leave the rest of their row no bits.
  if (asked.empty() && (name.empty() || name == "w8a8")) return "q8_0";
  if (four_bit_mode(name)) return "q4_zp";
  // Only the transformer of a 1-bit or ternary model was trained for that.
  return asked.empty() && is_low_bit(main_format(name)) ? "q4_k" : name;
}

VaePrecision vae_precision(const LinearTypes& types) {
  return lower_case(types.blocks) == kUnquantized ? VaePrecision::Stored : VaePrecision::Fastest;
}

}  // namespace flux

std::string* LinearTypes::of_group(std::string_view name) {
  const std::pair<std::string_view, std::string*> groups[] = {
      {"double", &double_blocks},      {"single_qkv", &single_qkv},
      {"single_mlp", &single_mlp},     {"single_output", &single_output},
      {"conditioning", &conditioning}, {"ends", &ends}};
  for (const auto& [group, field] : groups) {
    if (group == name) return field;
  }
  return nullptr;
}

void check_linear_types(const LinearTypes& types) {
  flux::check_type(types.blocks);
  for (const std::string* name : flux::by_group(types)) flux::check_type(*name);
}

}  // namespace packdot
