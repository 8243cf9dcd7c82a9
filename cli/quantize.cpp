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
  OpenOptions options = {.use = ModelUse::Tensors, .progress = show_progress("downloading")};
  std::string& type = options.type;
  add_model(arguments, model);
  arguments.add("OUT", &output, "The GGUF file to write");
  arguments.add("--type", &type, "q4_k_m, or one type for all matrices: q8_0, q4_k, ...")
      .required();
  add_quantize_flags(arguments, options.quantize);
  add_tokenizer(arguments, options.tokenizer);
  add_threads(arguments, options.quantize.threads);
  arguments.parse();

  const Format format = Recipe(type).format();
  check(format_info(format).gguf_id >= 0,
        "GGUF files cannot hold {0}; use --type {0} when you run the model instead", type);
  check_outputs({output});
  const Checkpoint checkpoint = open_model(model, options);
  checkpoint.save(output, show_progress("writing"));
  if (flux::is_transformer(checkpoint)) return;
  if (checkpoint.metadata.text(tokenizer_keys::kModel).value_or("none") == "none") {
    warn("the file has no tokenizer: {}",
         checkpoint.metadata.text(tokenizer_keys::kRefusal)
             .value_or("the model has none, as GGUF keys or as tokenizer.json"));
  }
  if (!runs_in_llama_cpp(format)) warn("llama.cpp does not run {}", type);
}

}  // namespace packdot::cli
