#include "image_options.h"

#include "packdot/image_pipeline.h"
#include "support.h"

namespace packdot::cli {
DenoiserArguments::DenoiserArguments(Arguments& arguments) : device(arguments) {
  arguments.add("--size", &size, "Width x height, in multiples of 16");
  arguments.add("--type", &type,
                "For the blocks: w8a8 (the default for floats), bf16 for no quantisation, q4_zp, "
                "w4a16, w4a8, w4a8_row, or a GGUF type");
  arguments.add("--linears", &linears,
                fmt::format("GROUP=TYPE, separated by commas, where GROUP is {}", kLinearGroups));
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
    std::string* const type = options.types.of_group(lower_case(setting.substr(0, equals)));
    if (equals == setting.npos || type == nullptr) {
      throw UsageError(fmt::format("--linears takes GROUP=TYPE, where GROUP is {}, not '{}'",
                                   kLinearGroups, setting));
    }
    *type = setting.substr(equals + 1);
  }
  check_linear_types(options.types);
  return options;
}

PictureSize DenoiserArguments::picture_size() const {
  const std::optional<PictureSize> parsed = parse_picture_size(size);
  if (!parsed) throw UsageError(fmt::format("--size must be like 1024x768, not '{}'", size));
  check_picture_size(*parsed);
  return *parsed;
}

Profile DenoiserArguments::profile() const {
  return profile_fine ? Profile::Fine : profile_phases ? Profile::Phases : Profile::Off;
}

}  // namespace packdot::cli
