#include "line_editor.h"

#include <histedit.h>
#include <termios.h>
#include <unistd.h>

#include <atomic>
#include <clocale>
#include <csignal>
#include <string_view>
#include <tuple>

#include "support.h"

namespace packdot::cli {
namespace {

constexpr int kHistorySize = 1000;

termios original_modes;
std::atomic<int> screen_descriptor = -1;

/// Asks the terminal to put ESC [200~ before a paste and ESC [201~ after it, or to stop that.
void set_bracketed_paste(bool on) {
  const std::string_view request = on ? "\x1b[?2004h" : "\x1b[?2004l";
  std::ignore = write(screen_descriptor, request.data(), request.size());
}

unsigned char insert_paste(EditLine* editor, int) {
  constexpr std::wstring_view kEnd = L"\x1b[201~";
  std::wstring paste;
  wchar_t previous = 0;
  for (wchar_t next = 0; !paste.ends_with(kEnd); previous = next) {
    if (el_wgetc(editor, &next) != 1) return CC_EOF;
    if (next != 0 && (next != '\n' || previous != '\r')) paste += next == '\r' ? L'\n' : next;
  }
  paste.resize(paste.size() - kEnd.size());
  el_winsertstr(editor, paste.c_str());
  return CC_REFRESH;
}

unsigned char insert_newline(EditLine* editor, int) {
  el_insertstr(editor, "\n");
  return CC_REFRESH;
}

const char* prompt(EditLine*) { return "> "; }

/// Ctrl-Z. libedit's own handlers would pass every signal on to the whole process group.
void suspend(int) {
  termios editing{};
  tcgetattr(STDIN_FILENO, &editing);
  LineEditor::restore_terminal();
  std::raise(SIGSTOP);
  tcsetattr(STDIN_FILENO, TCSANOW, &editing);
  set_bracketed_paste(true);
}

/// The terminal itself, in case stderr goes to a log.
FILE* open_screen() {
  const char* name = isatty(STDERR_FILENO) != 0 ? nullptr : ttyname(STDIN_FILENO);
  FILE* screen = name != nullptr ? std::fopen(name, "we") : fdopen(dup(STDERR_FILENO), "w");
  check(screen != nullptr, "cannot write to the terminal");
  return screen;
}

}  // namespace

LineEditor::LineEditor()
    : screen_(open_screen(), std::fclose),
      history_(history_init(), history_end),
      editor_(nullptr, el_end) {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // in another locale, libedit drops what it cannot decode
  tcgetattr(STDIN_FILENO, &original_modes);
  editor_.reset(el_init("packdot", stdin, screen_.get(), stderr));
  if (!editor_ || !history_) throw std::bad_alloc();
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, kHistorySize);
  history(history_.get(), &event, H_SETUNIQUE, 1);

  EditLine* editor = editor_.get();
  el_set(editor, EL_PROMPT, prompt);
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_HIST, history, history_.get());
  el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert a bracketed paste", insert_paste);
  el_wset(editor, EL_ADDFN, L"insert-newline", L"Start another line", insert_newline);
  for (const auto& [keys, action] : {std::pair("\\e[200~", "insert-paste"),
                                     {"\\e\\r", "insert-newline"},
                                     {"\\e[3~", "ed-delete-next-char"},
                                     {"\\e[1~", "ed-move-to-beg"},
                                     {"\\e[4~", "ed-move-to-end"},
                                     {"\\e[1;5C", "em-next-word"},
                                     {"\\e[1;5D", "ed-prev-word"},
                                     {"^W", "ed-delete-prev-word"},
                                     {"^R", "em-inc-search-prev"},
                                     {"^I", "ed-insert"}}) {
    el_set(editor, EL_BIND, keys, action, nullptr);
  }
  // The modes while editing (-d) and in between (-x). Line ends arrive as they were sent.
  el_set(editor, EL_SETTY, "-d", "-icrnl", "-inlcr", nullptr);
  el_set(editor, EL_SETTY, "-x", "-icrnl", "-icanon", "-echo", nullptr);

  screen_descriptor = fileno(screen_.get());
  set_bracketed_paste(true);
  std::signal(SIGTSTP, suspend);
}

LineEditor::~LineEditor() {
  std::signal(SIGTSTP, SIG_DFL);
  editor_.reset();
  restore_terminal();
  screen_descriptor = -1;
}

std::optional<std::string> LineEditor::read() {
  el_resize(editor_.get());
  std::fputs("\n", screen_.get());
  int count = 0;
  const char* typed = el_gets(editor_.get(), &count);
  if (typed == nullptr) std::fputs("\n", screen_.get());
  std::fflush(screen_.get());
  if (typed == nullptr) return std::nullopt;
  std::string message = typed;
  if (message.ends_with('\n')) message.pop_back();
  HistEvent event;
  if (!message.empty()) history(history_.get(), &event, H_ENTER, message.c_str());
  return message;
}

void LineEditor::restore_terminal() {
  if (screen_descriptor < 0) return;
  set_bracketed_paste(false);
  tcsetattr(STDIN_FILENO, TCSANOW, &original_modes);
}

}  // namespace packdot::cli
