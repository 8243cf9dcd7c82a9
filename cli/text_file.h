// Users' text: from files, pipes and the command line.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "arguments.h"

namespace packdot::cli {

/// More than the longest context holds.
inline constexpr size_t kMostPromptBytes = size_t{64} << 20;
/// As much as a tokenizer takes.
inline constexpr size_t kMostCorpusBytes = size_t{512} << 20;

/// The text of a file or a pipe ("-" is stdin), without its byte-order mark. It must be UTF-8, or
/// UTF-16 with a mark.
std::string read_text_file(const std::string& path, size_t most_bytes = kMostPromptBytes);

/// The same for stdin, a line at a time. UTF-8 is read only as far as each line goes.
class LineReader {
 public:
  std::optional<std::string> read();

 private:
  size_t offset_ = 0;
  std::optional<std::string> converted_;  ///< all of the input, if it was UTF-16
};

/// -p and -f.
struct TextArguments {
  /// `noun` is what the command calls its text.
  TextArguments(Arguments& arguments, std::string_view noun);
  TextArguments(const TextArguments&) = delete;
  TextArguments& operator=(const TextArguments&) = delete;

  /// A blank line joins the two.
  std::string read(size_t most_bytes);
  /// For the end of the command, by when a slow program upstream has had time to write.
  void warn_of_unread_input() const;

  const Arguments& arguments;
  std::string_view noun;
  std::string text;
  std::string file;
};

}  // namespace packdot::cli
