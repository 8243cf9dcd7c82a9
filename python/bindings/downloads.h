#pragma once

#include <cstdlib>

#include "packdot/interrupt.h"
#include "support.h"
#include "terminal.h"

namespace packdot::python {

/// Shows downloads on stderr as the command does, and lets Ctrl-C end them.
inline Progress downloads() {
  const char* const quiet = std::getenv("HF_HUB_DISABLE_PROGRESS_BARS");
  const std::string said = lower_case(quiet != nullptr ? quiet : "");
  const bool shown = said != "1" && said != "on" && said != "yes" && said != "true";
  return [show = shown ? cli::show_progress("downloading") : Progress()](
             std::string_view file, uint64_t done, uint64_t total) {
    poll_interrupt();
    if (show) show(file, done, total);
  };
}

}  // namespace packdot::python
