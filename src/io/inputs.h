// The files that the process is reading, which no output may replace.
#pragma once

#include <filesystem>

#include "packdot/files.h"

namespace packdot {

/// Holds what a model's folder has, but for the kinds of file that packdot writes.
InputHold hold_folder(const std::filesystem::path& folder);

/// Under any of its names.
bool is_input(const std::filesystem::path& file);

}  // namespace packdot
