// The arguments that several commands share. Each struct declares its own when it is made, and
// holds their values after Arguments::parse.
#pragma once

#include <string>

#include "arguments.h"
#include "packdot/checkpoint.h"
#include "packdot/device.h"
#include "packdot/language_model.h"

namespace packdot::cli {

void add_model(Arguments& arguments, std::string& name);
void add_threads(Arguments& arguments, int& threads);

/// Opens a GGUF file, a Hugging Face folder or a hub name, downloading what is missing.
Checkpoint open_checkpoint(const std::string& name);
/// The same, converted to `type` as it is read.
Checkpoint open_checkpoint(const std::string& name, const std::string& type, int threads);

/// Refuses, before any long work, an output that cannot be written or would replace the model.
void check_output(const std::string& output, const std::string& model);
void warn_of_long_context(const LanguageModel& model);

/// --device and -t.
struct DeviceArguments {
  explicit DeviceArguments(Arguments& arguments);
  DeviceArguments(const DeviceArguments&) = delete;
  DeviceArguments& operator=(const DeviceArguments&) = delete;

  Device open() const { return open(name); }
  /// Another device, with the same threads.
  Device open(const std::string& other) const;

  std::string name = "auto";
  int threads = 0;
};

/// MODEL, --type and --kv, with --device and -t.
struct ModelArguments {
  explicit ModelArguments(Arguments& arguments);

  /// With --type applied.
  Checkpoint open() const;

  std::string name;
  std::string type;
  std::string kv = "f16";
  DeviceArguments device;
};

}  // namespace packdot::cli
