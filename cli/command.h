#pragma once

#include <string>
#include <vector>

namespace packdot::cli {

/// Runs the command with the words that follow its name, and returns its exit status. It takes over
/// the process's signals.
int command(std::vector<std::string> words);

}  // namespace packdot::cli
