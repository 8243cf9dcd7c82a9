// The arguments that several commands share. Each struct declares its own when it is made, and
// holds their values after Arguments::parse.
#pragma once

#include <string>
#include <vector>

#include "arguments.h"
#include "packdot/checkpoint.h"
#include "packdot/device.h"
#include "packdot/language_model.h"
#include "packdot/open_model.h"
#include "packdot/tokenizer.h"

namespace packdot::cli {

void add_model(Arguments& arguments, std::string& name);
void add_threads(Arguments& arguments, int& threads);

void add_tokenizer(Arguments& arguments, std::string& name);
/// --pure and --force.
void add_quantize_flags(Arguments& arguments, QuantizeOptions& options);

/// Refuses, before the weights are loaded, one that is not the model's.
Tokenizer tokenizer_of(const Checkpoint& checkpoint);

/// --device, --gpu-memory and -t.
struct DeviceArguments {
  explicit DeviceArguments(Arguments& arguments);
  DeviceArguments(const DeviceArguments&) = delete;
  DeviceArguments& operator=(const DeviceArguments&) = delete;

  Device open() const;
  /// Another device, with the same threads.
  Device open(const std::string& other) const;

  std::string name = "auto";
  int64_t gpu_memory = 0;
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

/// --draft and --draft-tokens.
struct DraftArguments {
  explicit DraftArguments(Arguments& arguments);
  DraftArguments(const DraftArguments&) = delete;
  DraftArguments& operator=(const DraftArguments&) = delete;

  DraftOptions open() const;

  std::string name = "auto";
  int tokens = 0;
};

/// --lora and --lora-scale.
struct LoraArguments {
  LoraArguments(Arguments& arguments, std::string_view help);
  LoraArguments(const LoraArguments&) = delete;
  LoraArguments& operator=(const LoraArguments&) = delete;

  std::vector<Lora> loras() const;

  std::vector<std::string> paths;
  std::vector<float> scales;
};

/// MODEL, --type, --lora, the options of the KV cache, --device and -t.
struct ModelArguments {
  ModelArguments(
      Arguments& arguments, ModelUse use,
      std::string_view lora_help = "A LoRA adapter: a PEFT folder, a GGUF file or a hub name");

  /// With --type and --lora applied.
  Checkpoint open() { return open_with(lora.loras()); }
  Checkpoint open_with(std::vector<Lora> loras);
  KvOptions kv_options() const;
  /// With the options of the KV cache applied.
  LanguageModel load(const Checkpoint& checkpoint, const Device& on, ModelOptions options) const;

  const Arguments& arguments;
  ModelUse use;
  std::string name;
  std::string type;
  QuantizeOptions quantize;
  std::string tokenizer;
  DeviceArguments device;
  CacheArguments cache;
  LoraArguments lora;
  std::vector<int> exact_layers;
  bool use_shortlist = false;
  Shortlist shortlist;
  int sparse = 0;
  bool fp4_index = false;
  int snapshot_memory = ModelOptions().snapshot_memory;
};

}  // namespace packdot::cli
