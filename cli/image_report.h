// What `image` prints: one JSON object on stdout, or lines for a person.
#pragma once

#include "packdot/denoiser.h"

namespace packdot::cli {

/// The lines go to stderr.
void print_report(const DenoiseReport& report, uint64_t seed, double decode_milliseconds,
                  bool json);
void print_stopped(const Stopped& stopped, bool json);

}  // namespace packdot::cli
