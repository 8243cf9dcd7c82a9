#include "terminal.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "core/sizes.h"
#include "text/unicode.h"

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

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    const bool control = next.code < 0x20 || (next.code >= 0x7F && next.code < 0xA0);
    const bool plain = next.valid && !control;
    if (plain) {
      result += text.substr(0, next.size);
    } else if (text[0] == '\n') {
      result += "\\n";
    } else {
      result += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(plain ? next.size : 1);
  }
  return result;
}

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
