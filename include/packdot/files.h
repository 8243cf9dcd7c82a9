// The guards around files. packdot writes each whole or not at all, and never over an input.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "packdot/export.h"

namespace packdot {

/// Keeps files among the inputs until its last copy goes. An open Checkpoint has one.
using InputHold = std::shared_ptr<const void>;

/// For files that the caller reads itself. `others` are held for as long as they are.
PACKDOT_API InputHold hold_inputs(const std::vector<std::filesystem::path>& files,
                                  std::vector<InputHold> others = {});

/// Refuses what a failed download leaves in place of the file `name`: nothing, a Git LFS pointer or
/// a web page.
PACKDOT_API void check_download(std::string_view contents, std::string_view name);

/// Refuses outputs that could not be written, or that share a name, and changes no file. An empty
/// path is skipped. Call it before long work, and again once the inputs are open, since only then
/// is it known which files they are.
PACKDOT_API void check_outputs(const std::vector<std::filesystem::path>& outputs);

/// Removes what unfinished outputs have on disk. For a signal handler that then ends the process.
PACKDOT_API void abandon_outputs();

}  // namespace packdot
