#include "image_options.h"

#include <algorithm>
#include <charconv>

#include "packdot/image_pipeline.h"
#include "support.h"

namespace packdot::cli {
namespace {

constexpr std::string_view kGroupNames =
    "double, single_qkv, single_mlp, single_output, conditioning or ends";

struct Group {
  std::string_view name;
  std::string LinearTypes::*type;
};

constexpr Group kGroups[] = {
    {"double", &LinearTypes::double_blocks},      {"single_qkv", &LinearTypes::single_qkv},
    {"single_mlp", &LinearTypes::single_mlp},     {"single_output", &LinearTypes::single_output},
    {"conditioning", &LinearTypes::conditioning}, {"ends", &LinearTypes::ends}};

}  // namespace

DenoiserArguments::DenoiserArguments(Arguments& arguments) : device(arguments) {
  arguments.add("--size", &size, "Width x height, in multiples of 16");
  arguments.add("--type", &type,
                "For the blocks: w8a8 (the default for floats), bf16 for no quantisation, q4_zp, "
                "w4a16, w4a8, w4a8_row, or a GGUF type");
  arguments.add("--linears", &linears,
                fmt::format("GROUP=TYPE, separated by commas, where GROUP is {}", kGroupNames));
  arguments.add("--rotate", &rotate,
                "Spread outliers with a Hadamard rotation before W8A8 rounds them");
  arguments.add("--group", &group, "Weights that share a scale in q4_zp").range(16);
  arguments.add("--profile", &profile_phases, "Wait for each phase of a step, and report its time");
  arguments.add("--profile-fine", &profile_fine, "The same, with single blocks in three parts");
}

DenoiserOptions DenoiserArguments::options() const {
  DenoiserOptions options = {
      .types = {type},
      .rotate = rotate,
      .quantize = {.group = group, .threads = device.threads, .force = force}};
  for (const std::string& setting : linears) {
    const size_t equals = setting.find('=');
    const auto* found =
        std::ranges::find(kGroups, lower_case(setting.substr(0, equals)), &Group::name);
    if (equals == setting.npos || found == std::end(kGroups)) {
      throw UsageError(fmt::format("--linears takes GROUP=TYPE, where GROUP is {}, not '{}'",
                                   kGroupNames, setting));
    }
    options.types.*found->type = setting.substr(equals + 1);
  }
  check_linear_types(options.types);
  return options;
}

PictureSize DenoiserArguments::picture_size() const {
  const auto read = [](std::string_view text, int& number) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc() && end == text.data() + text.size();
  };
  const std::string_view text = size;
  const size_t cross = text.find_first_of("xX");
  PictureSize result;
  if (cross == text.npos || !read(text.substr(0, cross), result.width) ||
      !read(text.substr(cross + 1), result.height)) {
    throw UsageError(fmt::format("--size must be like 1024x768, not '{}'", size));
  }
  check_picture_size(result);
  return result;
}

Profile DenoiserArguments::profile() const {
  return profile_fine ? Profile::Fine : profile_phases ? Profile::Phases : Profile::Off;
}

}  // namespace packdot::cli
