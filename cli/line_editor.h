#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

struct editline;
struct history;

namespace packdot::cli {

/// Reads messages at the terminal on stdin, with libedit's editing and history. A paste is part of
/// one message, whatever its length and however many lines it has.
///
/// The terminal stays out of canonical mode for as long as the editor lives, since that mode cuts a
/// line at 4,095 bytes, also one that is typed ahead.
class LineEditor {
 public:
  LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  /// Gives nothing after Ctrl-D or a signal.
  std::optional<std::string> read();

  /// For a signal handler that ends the process.
  static void restore_terminal();

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> screen_;
  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
};

}  // namespace packdot::cli
