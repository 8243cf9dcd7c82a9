#include "commands.h"
#include "core/check.h"
#include "io/flux/parts.h"
#include "io/recipe.h"
#include "io/tokenizer_keys.h"
#include "options.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

bool runs_in_llama_cpp(Format format) {
  return format != Format::Q8_K && format != Format::PQ2_0 && format != Format::TQ2_0_G128 &&
         format != Format::PTQ1_0;
}

}  // namespace

void quantize_command(Arguments& arguments) {
  std::string model;
  std::string output;
  std::string type;
  int threads = 0;
  add_model(arguments, model);
  arguments.add("OUT", &output, "The GGUF file to write");
  arguments.add("--type", &type, "q4_k_m, or one type for all matrices: q8_0, q4_k, ...")
      .required();
  add_threads(arguments, threads);
  arguments.parse();

  const Format format = Recipe(type).format();
  check(format_info(format).gguf_id >= 0,
        "GGUF files cannot hold {0}; use --type {0} when you run the model instead", type);
  check_output(output, model);
  const Checkpoint checkpoint = open_checkpoint(model, type, threads);
  checkpoint.save(output, show_progress("writing"));
  if (flux::is_transformer(checkpoint)) return;
  if (checkpoint.metadata.text(tokenizer_keys::kModel).value_or("none") == "none") {
    report(fmt::format("warning: the file has no tokenizer: {}",
                       checkpoint.metadata.text(tokenizer_keys::kRefusal)
                           .value_or("the model has none, as GGUF keys or as tokenizer.json")));
  }
  if (!runs_in_llama_cpp(format)) report(fmt::format("warning: llama.cpp does not run {}", type));
}

}  // namespace packdot::cli
