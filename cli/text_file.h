#pragma once

#include <cstddef>
#include <string>

namespace packdot::cli {

/// More than the longest context holds.
inline constexpr size_t kMostPromptBytes = size_t{64} << 20;
/// As much as a tokenizer takes.
inline constexpr size_t kMostCorpusBytes = size_t{512} << 20;

/// The text of a file or a pipe ("-" is stdin) in UTF-8. A byte-order mark is dropped, and UTF-16
/// is converted.
std::string read_text_file(const std::string& path, size_t most_bytes = kMostPromptBytes);

/// For text that is read as it arrives: drops the mark of UTF-8, and refuses UTF-16.
void expect_utf8(std::string& start, const std::string& source);

}  // namespace packdot::cli
