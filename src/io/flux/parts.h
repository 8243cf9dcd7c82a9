// The pieces of open_image_part.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/checkpoint.h"
#include "packdot/image_parts.h"

namespace packdot::flux {

inline constexpr const char* kPipelineIndex = "model_index.json";
inline constexpr const char* kSchedulerConfig = "scheduler/scheduler_config.json";
inline constexpr const char* kManifest = "manifest.json";
/// What the names of a diffusers model's safetensors files start with.
inline constexpr const char* kDiffusersStem = "diffusion_pytorch_model";
inline constexpr const char* kTokenizerFolder = "tokenizer";
/// Follows the name of a bundle's matrix, for its W8A8 copy.
inline constexpr const char* kInt8Copy = "_i8";

inline constexpr const char* kFirstGeneration =
    "this is a FLUX.1 model; only FLUX.2 klein is supported";

/// False for the base model. A transformer whose files do not tell has no such key.
inline constexpr std::string_view kDistilledKey = "flux.is_distilled";

/// Settings of a VAE that its tensors do not show.
inline constexpr std::string_view kNormGroupsKey = "vae.norm_groups";
inline constexpr std::string_view kLatentEpsKey = "vae.latent_eps";

/// Whether a folder has the parts of a diffusers pipeline, with or without its index.
bool is_pipeline(const std::filesystem::path& path);
/// Refuses other pipelines than FLUX.2 klein.
void check_pipeline(const std::filesystem::path& folder);
/// Whether a folder or a safetensors file is meant for ImagePart::Transformer.
bool names_transformer(const std::filesystem::path& path);
/// Such a transformer, or else what Checkpoint::open gives.
Checkpoint open_any(const std::filesystem::path& path, const std::filesystem::path& tokenizer = {});

/// Refuses other models than FLUX.2. What has the right names already stays as it is.
Checkpoint with_transformer_names(Checkpoint checkpoint);

struct DiffusersNames {
  std::vector<std::string> stacked;  ///< the modules whose rows make the matrix, in order
  bool swapped = false;              ///< the matrix has its halves in the other order
};

/// For the BFL name of a matrix. Neither has the ending `.weight`.
DiffusersNames diffusers_names(std::string_view name);

/// Keeps the two halves and the statistics of the latent. Attention gets 1×1 convolutions.
Checkpoint with_vae_names(Checkpoint checkpoint);

Checkpoint open_bundle(const std::filesystem::path& folder);

/// Whether a matrix of the transformer is in one of its blocks.
inline bool is_in_block(std::string_view name) {
  return name.starts_with("double_blocks.") || name.starts_with("single_blocks.");
}

}  // namespace packdot::flux
