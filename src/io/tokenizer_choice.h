#pragma once

#include <filesystem>

#include "packdot/checkpoint.h"

namespace packdot {

/// Gives a model that came from `path` its tokenizer, as Checkpoint::open describes.
Checkpoint with_tokenizer(Checkpoint model, const std::filesystem::path& path,
                          const std::filesystem::path& tokenizer);

}  // namespace packdot
