#include "terminal.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "packdot/host.h"
#include "packdot/utf8.h"

namespace packdot::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// Whether stderr ends in a progress line that is still being redrawn.
bool line_open = false;

/// A failure to write to stderr is nothing to stop for, and fmt::print would throw.
void write_error_stream(const std::string& text) { std::fputs(text.c_str(), stderr); }

void draw(const std::string& line, bool terminal, bool finished) {
  line_open = terminal && !finished;
  write_error_stream((terminal ? "\r" : "") + line + (line_open ? "" : "\n"));
}

}  // namespace

void report(std::string_view message) {
  write_error_stream(fmt::format("{}packdot: {}\n", line_open ? "\n" : "", printable(message)));
  line_open = false;
}

Progress show_progress(std::string verb) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const auto interval = std::chrono::milliseconds(terminal ? 100 : 5000);
  return [=, verb = std::move(verb), last = Clock::now()](std::string_view file, uint64_t done,
                                                          uint64_t total) mutable {
    const bool finished = done >= total;
    if (!finished && Clock::now() - last < interval) return;
    last = Clock::now();
    const std::string line = fmt::format("{} {}: {}% of {}", verb, printable(file),
                                         finished ? 100 : done * 100 / total, readable_size(total));
    draw(line, terminal, finished);
  };
}

std::function<void(int done, int steps)> show_steps() {
  constexpr int kBarWidth = 32;
  const bool terminal = isatty(STDERR_FILENO) != 0;
  return [=, start = Clock::now()](int done, int steps) mutable {
    if (done == 0) start = Clock::now();
    if (done == 0 && !terminal) return;
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    const std::string bar =
        fmt::format("[{:.<{}}] ", std::string(done * kBarWidth / steps, '#'), kBarWidth);
    draw(fmt::format("denoising: {}step {} of {}, {:.1f} s", terminal ? bar : "", done, steps,
                     seconds),
         terminal, done == steps);
  };
}

}  // namespace packdot::cli
