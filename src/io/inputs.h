// The files that the process is reading, which no output may replace.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

namespace packdot {

/// Keeps files among the inputs until its last copy goes.
using InputHold = std::shared_ptr<const void>;

/// `others` are held for as long as the files.
InputHold hold_inputs(const std::vector<std::filesystem::path>& files,
                      std::vector<InputHold> others = {});

/// Holds what a model's folder has, but for the kinds of file that packdot writes.
InputHold hold_folder(const std::filesystem::path& folder);

/// Under any of its names.
bool is_input(const std::filesystem::path& file);

}  // namespace packdot
