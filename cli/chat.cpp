#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <optional>

#include "commands.h"
#include "conversation.h"
#include "line_editor.h"
#include "support.h"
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

/// Ctrl-C gives an empty message, so that one pressed just too late does not end the conversation.
std::optional<std::string> ask_for_message(LineEditor& editor) {
  const CatchInterrupt catching(true);
  const std::optional<std::string> message = editor.read();
  return interrupted ? "" : message;
}

constexpr const char* kHelp =
    "/clear      start afresh\n"
    "/help       show this\n"
    "/exit       leave, as Ctrl-D does\n"
    "Ctrl-C      stop an answer, or drop the message\n"
    "Alt-Enter   start another line; a paste keeps its own\n"
    "Up, Ctrl-R  recall an earlier message\n";

class Chat {
 public:
  Chat(AnswerArguments& settings, const Checkpoint& checkpoint, bool timings)
      : settings_(settings),
        tokenizer_(tokenizer_of(checkpoint)),
        template_(settings.chat.open(checkpoint.metadata, tokenizer_)),
        answerer_(settings, checkpoint, tokenizer_),
        messages_(settings.opening),
        timings_(timings) {}

  /// Returns false for /exit.
  bool take(const std::string& line) {
    const std::string_view word =
        std::string_view(line).substr(0, line.find_last_not_of(" \t\n") + 1);
    if (word == "/exit") return false;
    if (word == "/help") {
      std::fputs(kHelp, stderr);
    } else if (word == "/clear") {
      messages_ = settings_.opening;
    } else if (!word.empty()) {
      answer(line);
    }
    return true;
  }

  /// Once, unless the timings have.
  void name_device() {
    if (!device_named_) std::fputs(fmt::format("device: {}\n", answerer_.device()).c_str(), stderr);
    device_named_ = true;
  }

 private:
  /// If it throws, the conversation stays as it was.
  void answer(const std::string& line) {
    const ChatOptions options = settings_.chat.options();
    std::vector<ChatMessage> messages = messages_;
    messages.push_back({"user", line});
    const int context = answerer_.context();
    const size_t dropped =
        template_.drop_oldest_turns(messages, context, answerer_.max_tokens(), options);
    const ChatPrompt prompt = settings_.chat.prompt(template_, messages);
    if (dropped > 0 && std::ssize(prompt.tokens) < context) {
      report(fmt::format("the context of {} tokens is full: dropped the oldest turns ({} messages)",
                         context, dropped));
    }
    const CatchInterrupt catching(false);
    const Generation answer = answerer_.answer(
        prompt.tokens, {.cancelled = [] { return interrupted.load(); }, .format = prompt.format});
    messages.push_back({"assistant", answer.text, answer.reasoning});
    messages_ = std::move(messages);
    if (timings_ ||
        (answer.reason != StopReason::EndToken && answer.reason != StopReason::StopString)) {
      answerer_.summarise(answer);
      device_named_ = true;
    }
  }

  const AnswerArguments& settings_;
  Tokenizer tokenizer_;
  ChatTemplate template_;
  Answerer answerer_;
  std::vector<ChatMessage> messages_;
  bool timings_;
  bool device_named_ = false;
};

void talk(Chat& chat, LineEditor& editor) {
  chat.name_device();
  std::fputs("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the rest.\n", stderr);
  while (const auto message = ask_for_message(editor)) {
    try {
      if (!chat.take(*message)) return;
    } catch (const Error& error) {
      // Someone at a terminal can go on, with a shorter message.
      report(error.what());
    }
  }
}

void answer_lines(Chat& chat) {
  LineReader lines;
  while (const auto line = lines.read()) {
    if (!chat.take(*line)) break;
  }
  chat.name_device();
}

}  // namespace

void chat_command(Arguments& arguments) {
  bool timings = false;
  arguments.add("--timings", &timings, "Show the speed of each answer");
  AnswerArguments settings(arguments);
  settings.parse(arguments);

  // It comes first, so that what is pasted while the model loads is whole.
  std::optional<LineEditor> editor;
  if (isatty(STDIN_FILENO) != 0) editor.emplace();
  Chat chat(settings, settings.model.open(), timings);
  if (editor) {
    talk(chat, *editor);
  } else {
    answer_lines(chat);
  }
}

}  // namespace packdot::cli
