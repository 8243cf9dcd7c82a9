#include "terminal.h"

#include <fmt/core.h>
#include <unistd.h>
#include <utf8proc.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace packdot::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// Whether stderr ends in a progress line that is still being redrawn.
bool line_open = false;

/// A failure to write to stderr is nothing to stop for, and fmt::print would throw.
void write_error_stream(const std::string& text) { std::fputs(text.c_str(), stderr); }

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(
        reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
    const bool plain = length > 0 && utf8proc_category(code) != UTF8PROC_CATEGORY_CC;
    if (plain) {
      result += text.substr(0, length);
    } else if (text[0] == '\n') {
      result += "\\n";
    } else {
      result += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(plain ? length : 1);
  }
  return result;
}

std::string readable_size(uint64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 1e9) return fmt::format("{:.2f} GB", size / 1e9);
  if (size >= 1e6) return fmt::format("{:.1f} MB", size / 1e6);
  if (size >= 1e3) return fmt::format("{:.1f} kB", size / 1e3);
  return fmt::format("{} B", bytes);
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
    line_open = terminal && !finished;
    write_error_stream((terminal ? "\r" : "") + line + (line_open ? "" : "\n"));
  };
}

}  // namespace packdot::cli
