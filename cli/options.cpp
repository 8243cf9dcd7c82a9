#include "options.h"

#include <algorithm>

#include "core/check.h"
#include "core/names.h"
#include "io/recipe.h"
#include "packdot/hub.h"
#include "packdot/quantize.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

void warn_of_requantising(const Checkpoint& source, const Checkpoint& converted) {
  for (size_t i = 0; i < source.tensors.size(); ++i) {
    const std::string& from = source.tensors[i].type;
    const std::string& to = converted.tensors[i].type;
    const auto quantised = [](std::string_view type) {
      const auto formats = all_formats();
      return type != "f32" && type != "f16" && type != "bf16" &&
             std::ranges::find(formats, type, &FormatInfo::name) != formats.end();
    };
    if (from != to && quantised(from) && quantised(to)) {
      report(fmt::format("warning: requantising {} to {} loses more than starting from floats",
                         from, to));
      return;
    }
  }
}

}  // namespace

void add_model(Arguments& arguments, std::string& name) {
  arguments.add("MODEL", &name,
                "A GGUF file, a Hugging Face folder, or a hub name: OWNER/NAME[:TYPE]");
}

void add_threads(Arguments& arguments, int& threads) {
  arguments.add("-t,--threads", &threads, "CPU threads (default: every core)").range(0, 1024);
}

Checkpoint open_checkpoint(const std::string& name) {
  return Checkpoint::open(locate_model(name, show_progress("downloading")));
}

Checkpoint open_checkpoint(const std::string& name, const std::string& type, int threads) {
  // A mistyped type is refused before a long download.
  static_cast<void>(Recipe(type));
  const Checkpoint source = open_checkpoint(name);
  Checkpoint converted = quantize(source, type, {.threads = threads});
  warn_of_requantising(source, converted);
  return converted;
}

DeviceArguments::DeviceArguments(Arguments& arguments) {
  arguments.add("--device", &name, "auto, cpu, cuda, reference, or a name from `packdot devices`");
  add_threads(arguments, threads);
}

ModelArguments::ModelArguments(Arguments& arguments) : device(arguments) {
  add_model(arguments, name);
  arguments.add("--type", &type, "Quantise while loading: q4_k_m, q8_0, q4_zp, w8a8, ...");
  arguments.add("--kv", &kv, "The format of the KV cache");
}

Checkpoint ModelArguments::open() const {
  check(lower_case(kv) == "f16", "unknown KV cache preset '{}': choose f16", kv);
  return type.empty() ? open_checkpoint(name) : open_checkpoint(name, type, device.threads);
}

}  // namespace packdot::cli
