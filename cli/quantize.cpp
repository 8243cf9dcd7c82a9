#include <filesystem>

#include "commands.h"
#include "core/check.h"
#include "io/gguf_split.h"
#include "io/recipe.h"
#include "io/tokenizer_keys.h"
#include "options.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

namespace fs = std::filesystem;

/// Whether `file` is the model at `model`, one of its parts, or a file that its folder needs.
bool belongs_to(const fs::path& file, const fs::path& model) {
  std::error_code missing;
  const auto is = [&](const fs::path& other) { return fs::equivalent(file, other, missing); };
  if (const auto split = SplitName::parse(model.string())) {
    for (int64_t i = 0; i < split->count; ++i) {
      if (is(split->part(i))) return true;
    }
  }
  for (const fs::path& entry : fs::directory_iterator(model, missing)) {
    if (entry.extension() != ".gguf" && is(entry)) return true;
  }
  return is(model);
}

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
  check(!belongs_to(output, model), "will not overwrite {}, which is the input", output);
  const Checkpoint checkpoint = open_checkpoint(model, type, threads);
  if (const auto refusal = checkpoint.metadata.text(tokenizer_keys::kRefusal)) {
    report(fmt::format("warning: the file will have no tokenizer: {}", *refusal));
  }
  if (!runs_in_llama_cpp(format)) report(fmt::format("warning: llama.cpp does not run {}", type));
  checkpoint.save(output, show_progress("writing"));
}

}  // namespace packdot::cli
