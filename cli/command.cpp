#include "command.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <new>

#include "commands.h"
#include "line_editor.h"
#include "packdot/files.h"
#include "packdot/host.h"
#include "packdot/warning.h"
#include "support.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

void end_by_signal(int number) {
  abandon_outputs();
  LineEditor::restore_terminal();
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void handle_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE}) {
    if (std::signal(number, end_by_signal) == SIG_IGN) std::signal(number, SIG_IGN);
  }
  // A file that outgrows its limit is then an ordinary write error.
  std::signal(SIGXFSZ, SIG_IGN);
}

/// The next file or socket would take a closed stream's number, and get what is printed. Opened the
/// wrong way round, the stand-in fails just as the closed stream did.
void occupy_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

void run(std::vector<std::string> words) {
  const WarningScope warnings(
      [](std::string_view message) { report(fmt::format("warning: {}", message)); });
  if (words.size() == 1 && words[0] == "--version") {
    fmt::print("packdot {}\n", PACKDOT_VERSION);
  } else {
    Arguments("packdot", "Run neural networks on packed low-bit weights", std::move(words))
        .dispatch(kCommands);
  }
  check(std::fflush(stdout) == 0 && std::ferror(stdout) == 0, "cannot write to standard output");
}

}  // namespace

int command(std::vector<std::string> words) {
  occupy_closed_streams();
  handle_signals();
  try {
    run(std::move(words));
  } catch (const HelpShown&) {
    return 0;
  } catch (const UsageError& error) {
    report(error.what());
    return 2;
  } catch (const std::bad_alloc&) {
    // What the command held has been given back by now.
    const std::optional<uint64_t> free = free_host_memory();
    report(free ? fmt::format("out of memory: this needs more than the {} that the host has free",
                              readable_size(*free))
                : "out of memory");
    return 1;
  } catch (const std::exception& error) {
    report(error.what());
    return 1;
  }
  return 0;
}

}  // namespace packdot::cli
