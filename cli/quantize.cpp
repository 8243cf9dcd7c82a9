#include "packdot/quantize.h"
#include "commands.h"
#include "options.h"
#include "packdot/calibrate.h"
#include "packdot/files.h"
#include "support.h"
#include "terminal.h"
#include "text_file.h"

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
  std::string size;
  std::string text_file;
  std::string imatrix;
  OpenOptions opening = {.use = ModelUse::Tensors, .progress = show_progress("downloading")};
  CalibrateOptions options = {.measuring = show_progress("measuring")};
  const std::string& type = options.type;
  add_model(arguments, model);
  arguments.add("OUT", &output, "The GGUF file to write");
  const Option& type_option = arguments.add(
      "--type", &options.type,
      "A mix such as q4_k_m or q2_k, or one format for all matrices: q8_0, q4_k, ...");
  arguments
      .add("--size", &size,
           "In place of a type: the mix that loses least within this size, such as 4.5GB")
      .excludes(type_option);
  const Option& calibrate = arguments.add("--calibrate", &text_file,
                                          "A text to run the model on, so that rounding changes "
                                          "its outputs least; - is standard input");
  arguments.add("--calibrate-tokens", &options.tokens, "The most tokens of that text to use")
      .range(32)
      .needs(calibrate);
  arguments.add("--imatrix", &imatrix, "An importance matrix from llama-imatrix")
      .excludes(calibrate);
  arguments.add_repeatable(
      "--tensor-type", &options.quantize.tensor_types,
      "PATTERN=FORMAT, for the matrices whose names a regular expression matches");
  add_quantize_flags(arguments, options.quantize);
  LoraArguments lora(arguments, "A LoRA adapter to merge into the weights first");
  add_tokenizer(arguments, opening.tokenizer);
  arguments.add("--device", &options.device,
                "Where --calibrate and --size run the model; `packdot devices` lists them");
  add_threads(arguments, options.quantize.threads);
  arguments.parse();

  if (arguments.given(&size)) {
    options.size = parse_size(size);
  } else if (type.empty()) {
    throw UsageError("--type or --size is required");
  }
  const Format format = type.empty() ? Format::Q8_0 : main_format(type);
  check(format_info(format).gguf_id >= 0,
        "GGUF files cannot hold {0}; use --type {0} when you run the model instead", type);
  if (arguments.given(&text_file)) options.text = read_text_file(text_file, kMostCorpusBytes);
  options.quantize.imatrix = imatrix;
  const InputHold held = hold_inputs({text_file, imatrix});
  check_outputs({output});
  options.writing = show_progress(options.text ? "calibrating and writing" : "writing");
  opening.loras = lora.loras();
  const bool runs = options.text || options.size > 0;
  if (runs) {
    opening.use = ModelUse::Text;
  } else {
    arguments.warn_of({&options.device}, "without --calibrate or --size");
    opening.type = type;
    opening.quantize = options.quantize;
  }
  const Checkpoint checkpoint = open_model(model, opening);
  runs ? write_calibrated(checkpoint, output, options) : checkpoint.save(output, options.writing);
  if (is_image_transformer(checkpoint)) return;
  if (const auto reason = why_no_tokenizer(checkpoint.metadata)) {
    warn("the file has no tokenizer: {}", *reason);
  }
  if (!runs_in_llama_cpp(format)) warn("llama.cpp does not run {}", type);
}

}  // namespace packdot::cli
