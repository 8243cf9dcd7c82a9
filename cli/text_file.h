#pragma once

#include <string>

namespace packdot::cli {

/// The text of a file or a pipe ("-" is stdin) in UTF-8. A byte-order mark is dropped, and UTF-16
/// that has one is converted.
std::string read_text_file(const std::string& path);

}  // namespace packdot::cli
