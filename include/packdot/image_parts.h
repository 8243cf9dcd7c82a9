// The files of a FLUX.2 klein model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include "packdot/adapter.h"
#include "packdot/checkpoint.h"
#include "packdot/export.h"
#include "packdot/format.h"

namespace packdot {

enum class ImagePart : uint8_t {
  Transformer,  ///< a diffusers folder, a safetensors or GGUF file, or a bundle
  TextEncoder,  ///< a Qwen3 model, as for Checkpoint::open, or its safetensors file alone
  Vae,          ///< a diffusers folder or a safetensors file
};

/// Where a diffusers pipeline has the part.
constexpr const char* folder_of(ImagePart part) {
  return part == ImagePart::Transformer ? "transformer"
         : part == ImagePart::Vae       ? "vae"
                                        : "text_encoder";
}

/// Opens a part at its own path, or finds it in the folder of a diffusers pipeline. The tensors of
/// the transformer and the VAE get the names and the row order of Black Forest Labs' files.
/// `tokenizer` is for the text encoder, as in Checkpoint::open.
PACKDOT_API Checkpoint open_image_part(const std::filesystem::path& path, ImagePart part,
                                       const std::filesystem::path& tokenizer = {});

/// Checks the files now, and adds their updates to the transformer's matrices as those are read. A
/// quantised matrix that gets one becomes bf16.
PACKDOT_API Checkpoint merge_loras(Checkpoint transformer, std::span<const Lora> loras,
                                   int threads = 0);

/// Whether the tensors are those of FLUX's transformer, of either generation and in either naming.
PACKDOT_API bool is_image_transformer(const Checkpoint& checkpoint);

/// As `quantize`, but only the matrices of the transformer's blocks are converted. The small layers
/// around them stay floats, or become f16.
PACKDOT_API Checkpoint quantize_transformer(const Checkpoint& source, std::string_view type,
                                            const QuantizeOptions& options = {});

}  // namespace packdot
