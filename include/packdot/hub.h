#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "packdot/export.h"
#include "packdot/image_parts.h"
#include "packdot/progress.h"

namespace packdot {

/// The path to give Checkpoint::open for `name`, which is one of:
///
/// - a file or folder that exists, returned as it is;
/// - OWNER/NAME, a repository on the Hugging Face hub;
/// - OWNER/NAME:TYPE, the GGUF file in it with that type in its name, or with that whole name.
///
/// What the cache of huggingface_hub lacks is downloaded into it, as that library's environment
/// variables direct. If the hub cannot be reached or its newest revision fails, the newest one in
/// the cache that has the model is used, with a warning.
PACKDOT_API std::filesystem::path locate_model(std::string_view name,
                                               const Progress& progress = {});

/// The same for Checkpoint::open_metadata: safetensors weights are not downloaded.
PACKDOT_API std::filesystem::path locate_metadata(std::string_view name,
                                                  const Progress& progress = {});

/// The same for open_image_part. Of a diffusers pipeline only that part is downloaded, and
/// OWNER/NAME:FILE may also name a safetensors file.
PACKDOT_API std::filesystem::path locate_image_part(std::string_view name, ImagePart part,
                                                    const Progress& progress = {});
/// Several parts of a pipeline, from one revision. What is no pipeline is taken for the first.
PACKDOT_API std::filesystem::path locate_image_parts(std::string_view name,
                                                     std::span<const ImagePart> parts,
                                                     const Progress& progress = {});

}  // namespace packdot
