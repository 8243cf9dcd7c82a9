// LoRA adapters. docs/adapters.md says which are taken.
#pragma once

#include <filesystem>

#include "packdot/checkpoint.h"
#include "packdot/export.h"

namespace packdot {

struct Lora {
  /// For a language model, a PEFT folder or a GGUF adapter. For an image model, a safetensors file,
  /// or a folder that diffusers or PEFT has saved.
  std::filesystem::path path;
  float scale = 1;
};

/// Checks a language model's adapter against its base, and refuses every variant of LoRA that
/// packdot does not compute. Its name is that of the file or the folder.
PACKDOT_API Adapter read_adapter(const Lora& lora, const Checkpoint& base);

/// A view without Checkpoint::adapters, whose updates are added to the matrices as those are read.
/// A matrix that gets one becomes F32.
PACKDOT_API Checkpoint merge_adapters(Checkpoint model, int threads = 0);

}  // namespace packdot
