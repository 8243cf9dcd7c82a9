#include "packdot/synthesize.h"

#include <fmt/ranges.h>

#include "commands.h"
#include "options.h"
#include "terminal.h"

namespace packdot::cli {

void synthesize_command(Arguments& arguments) {
  std::string name;
  std::string output;
  std::string type;
  SynthesizeOptions options;
  arguments.add("SHAPE", &name, fmt::format("One of {}", fmt::join(synthetic_shapes(), ", ")));
  arguments.add("OUT", &output, "The GGUF file to write");
  arguments
      .add("--type", &type, "A mix such as q4_k_m, or one format for all matrices: q8_0, q2_k, ...")
      .required();
  arguments.add("--layers", &options.layers, "Layers (default: as in the real model)")
      .range(1, 1024);
  add_threads(arguments, options.threads);
  arguments.parse();

  synthesize(name, type, options).save(output, show_progress("writing"));
}

}  // namespace packdot::cli
