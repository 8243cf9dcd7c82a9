#pragma once

#include <string>
#include <string_view>

#include "packdot/progress.h"

namespace packdot::cli {

/// Writes a refusal or a warning to stderr, as one line.
void report(std::string_view message);

/// Shows progress on stderr: redrawn in place on a terminal, and a line now and then elsewhere.
Progress show_progress(std::string verb);

/// The same for denoising, as a bar on a terminal.
std::function<void(int done, int steps)> show_steps();

}  // namespace packdot::cli
