#include "packdot/quantize.h"
#include "commands.h"
#include "options.h"
#include "packdot/files.h"
#include "support.h"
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

  const Format format = main_format(type);
  check(format_info(format).gguf_id >= 0,
        "GGUF files cannot hold {0}; use --type {0} when you run the model instead", type);
  check_outputs({output});
  const Checkpoint checkpoint = open_model(model, options);
  checkpoint.save(output, show_progress("writing"));
  if (is_image_transformer(checkpoint)) return;
  if (const auto reason = why_no_tokenizer(checkpoint.metadata)) {
    warn("the file has no tokenizer: {}", *reason);
  }
  if (!runs_in_llama_cpp(format)) warn("llama.cpp does not run {}", type);
}

}  // namespace packdot::cli
