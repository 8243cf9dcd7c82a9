// The arguments that several commands share. Each struct declares its own when it is made, and
// holds their values after Arguments::parse.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "arguments.h"
#include "packdot/checkpoint.h"
#include "packdot/device.h"
#include "packdot/language_model.h"
#include "packdot/tokenizer.h"

namespace packdot::cli {

void add_model(Arguments& arguments, std::string& name);
void add_threads(Arguments& arguments, int& threads);

/// A language model, or the transformer of an image model.
Checkpoint open_path(const std::filesystem::path& path);
/// Takes a hub name too, and downloads what is missing.
Checkpoint open_checkpoint(const std::string& name);
/// The same, converted to `type` as it is read.
Checkpoint open_checkpoint(const std::string& name, const std::string& type, int threads);

/// Refuses, before any long work, an output that cannot be written or would replace the model.
void check_output(const std::string& output, const std::string& model);
/// Refuses, before the weights are loaded, one that is not the model's.
Tokenizer tokenizer_of(const Checkpoint& checkpoint);
void warn_of_long_context(const LanguageModel& model);

/// -p and -f.
struct TextArguments {
  /// `noun` is what the command calls its text.
  TextArguments(Arguments& arguments, std::string_view noun);
  TextArguments(const TextArguments&) = delete;
  TextArguments& operator=(const TextArguments&) = delete;

  std::string read(const Arguments& arguments, size_t most_bytes);

  std::string_view noun;
  std::string text;
  std::string file;
};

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

/// --kv, and the options that change its formats, window and sink.
struct CacheArguments {
  explicit CacheArguments(Arguments& arguments);
  CacheArguments(const CacheArguments&) = delete;
  CacheArguments& operator=(const CacheArguments&) = delete;

  KvOptions options() const;

  std::string preset = "f16";
  std::string keys;
  std::string values;
  int window = -1;
  int sink = -1;
};

/// MODEL, --type, the options of the KV cache, --device and -t.
struct ModelArguments {
  explicit ModelArguments(Arguments& arguments);

  /// With --type applied.
  Checkpoint open() const;
  /// With the options of the KV cache applied. Warns if they are slow on the device.
  LanguageModel load(const Checkpoint& checkpoint, const Device& on, ModelOptions options) const;

  std::string name;
  std::string type;
  DeviceArguments device;
  CacheArguments cache;
  std::vector<int> exact_layers;
  bool use_shortlist = false;
  Shortlist shortlist;
  int sparse = 0;
};

}  // namespace packdot::cli
