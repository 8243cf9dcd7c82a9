#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <optional>

#include "commands.h"
#include "conversation.h"
#include "core/check.h"
#include "terminal.h"
#include "text_file.h"

namespace packdot::cli {
namespace {

std::atomic<bool> interrupted = false;

/// While it lives, Ctrl-C sets `interrupted` and does not end the program.
class CatchInterrupt {
 public:
  explicit CatchInterrupt(bool ends_reads) {
    struct sigaction action = {};
    action.sa_handler = [](int) { interrupted = true; };
    action.sa_flags = ends_reads ? 0 : SA_RESTART;
    interrupted = false;
    sigaction(SIGINT, &action, &previous_);
  }
  CatchInterrupt(const CatchInterrupt&) = delete;
  CatchInterrupt& operator=(const CatchInterrupt&) = delete;
  ~CatchInterrupt() { sigaction(SIGINT, &previous_, nullptr); }

 private:
  struct sigaction previous_ = {};
};

/// Gives nothing at the end of the input.
std::optional<std::string> read_line() {
  std::string line;
  int c = 0;
  while ((c = getchar_unlocked()) != EOF && c != '\n') {
    if (line.size() == kMostPromptBytes) {
      fail("a message is larger than the limit of {} MiB", kMostPromptBytes >> 20);
    }
    line += static_cast<char>(c);
  }
  expect_utf8(line, "the input");
  if (c == EOF && line.empty()) return std::nullopt;
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

/// Ctrl-C gives an empty line, so that one pressed just too late does not end the conversation.
std::optional<std::string> ask_for_line() {
  const CatchInterrupt catching(true);
  std::fputs("\n> ", stderr);
  std::optional<std::string> line = read_line();
  if (!line) std::fputs("\n", stderr);
  std::clearerr(stdin);
  return interrupted ? "" : line;
}

}  // namespace

void chat_command(Arguments& arguments) {
  bool timings = false;
  arguments.add("--timings", &timings, "Show the speed of each answer");
  AnswerArguments settings(arguments);
  settings.parse(arguments);

  const Checkpoint checkpoint = settings.model.open();
  const Tokenizer tokenizer = tokenizer_of(checkpoint);
  const ChatTemplate chat = settings.chat.open(checkpoint.metadata, tokenizer);
  Answerer answerer(settings, checkpoint, tokenizer);

  const bool terminal = isatty(STDIN_FILENO) != 0;
  if (terminal)
    std::fputs("Ctrl-C stops an answer, /clear starts afresh, Ctrl-D leaves.\n", stderr);
  std::vector<ChatMessage> messages = settings.opening;
  while (const auto line = terminal ? ask_for_line() : read_line()) {
    if (*line == "/clear") messages = settings.opening;
    if (*line == "/clear" || line->empty()) continue;
    messages.push_back({"user", *line});
    try {
      const CatchInterrupt catching(false);
      const Generation answer = answerer.answer(chat.encode(messages, settings.chat.options()),
                                                {.cancelled = [] { return interrupted.load(); }});
      messages.push_back({"assistant", answer.text});
      if (timings || answer.reason != StopReason::EndToken) answerer.summarise(answer);
    } catch (const Error& error) {
      if (!terminal) throw;
      // Someone at a terminal can go on, with a shorter message or after /clear.
      report(error.what());
      messages.pop_back();
    }
  }
}

}  // namespace packdot::cli
