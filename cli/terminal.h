#pragma once

#include <string>
#include <string_view>

#include "packdot/progress.h"

namespace packdot::cli {

/// One line that is safe to show: control characters and invalid UTF-8 become escapes like \x1b.
std::string printable(std::string_view text);

/// Writes a refusal or a warning to stderr, as one line.
void report(std::string_view message);

/// Shows progress on stderr: redrawn in place on a terminal, and a line now and then elsewhere.
Progress show_progress(std::string verb);

/// The same for denoising, as a bar on a terminal.
std::function<void(int done, int steps)> show_steps();

}  // namespace packdot::cli
