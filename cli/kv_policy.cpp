#include "packdot/kv_policy.h"

#include "commands.h"
#include "options.h"
#include "packdot/files.h"
#include "support.h"
#include "terminal.h"
#include "text_file.h"

namespace packdot::cli {

void kv_policy_command(Arguments& arguments) {
  std::string model;
  std::string output;
  std::string text_file;
  OpenOptions opening = {.use = ModelUse::Text, .progress = show_progress("downloading")};
  KvSearchOptions options = {.progress = show_progress("measuring")};
  add_model(arguments, model);
  arguments.add("OUT", &output, "The JSON file to write, which --kv takes");
  arguments.add("-f,--file", &text_file, "A text to run the model on; - is standard input")
      .required();
  arguments.add("--bits", &options.bits, "For a cached value, on average; compact has 4.5");
  arguments.add("--by-head", &options.by_head,
                "Let a layer's KV heads differ, which loses less and is slower");
  arguments.add("--tokens", &options.tokens, "The most tokens of the text to use").range(1);
  arguments.add("--kv-window", &options.window, "Recent tokens to read as f16").range(0);
  arguments.add("--kv-sink", &options.sink, "First tokens to keep as f16").range(0);
  add_tokenizer(arguments, opening.tokenizer);
  arguments.add("--device", &options.device, "Where the model runs; `packdot devices` lists them");
  add_threads(arguments, options.threads);
  arguments.parse();
  if (!lower_case(output).ends_with(".json"))
    throw UsageError("OUT must end in .json, by which --kv tells it from a preset");

  const std::string text = read_text_file(text_file, kMostCorpusBytes);
  const InputHold held = hold_inputs({text_file});
  check_outputs({output});
  const Checkpoint checkpoint = open_model(model, opening);
  check_outputs({output});
  write_kv_policy(output, search_kv_policy(checkpoint, text, options));
}

}  // namespace packdot::cli
