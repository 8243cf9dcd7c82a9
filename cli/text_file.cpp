#include "text_file.h"

#include <iconv.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>
#include <type_traits>

#include "packdot/utf8.h"
#include "support.h"

namespace packdot::cli {
namespace {

std::string read_bytes(const std::string& path, size_t most) {
  const auto check_size = [&](uint64_t size) {
    check(size <= most, "{} is larger than the limit of {} MiB", path, most >> 20);
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> opened(
      path == "-" ? nullptr : std::fopen(path.c_str(), "rb"), &std::fclose);
  FILE* file = path == "-" ? stdin : opened.get();
  std::string bytes;
  if (struct stat status{}; file != nullptr && fstat(fileno(file), &status) == 0) {
    check_size(status.st_size);
    bytes.reserve(status.st_size);
  }
  std::array<char, 1 << 16> buffer{};
  while (file != nullptr && std::feof(file) == 0 && std::ferror(file) == 0) {
    const size_t count = std::fread(buffer.data(), 1, buffer.size(), file);
    check_size(bytes.size() + count);
    bytes.append(buffer.data(), count);
  }
  const int code = errno;
  check(file != nullptr && std::ferror(file) == 0, "cannot read {}: {}", path,
        std::generic_category().message(code));
  return bytes;
}

std::string from_utf16(std::string bytes, std::string_view source) {
  const std::unique_ptr<std::remove_pointer_t<iconv_t>, int (*)(iconv_t)> converter(
      iconv_open("UTF-8", "UTF-16"), iconv_close);
  std::string text(bytes.size() / 2 * 3, '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter.get(), &from, &unread, &to, &room);
  check(unread == 0, "{} is not valid UTF-16: see byte {}", source, bytes.size() - unread);
  text.resize(text.size() - room);
  return text;
}

void check_text(std::string_view text, std::string_view source, size_t offset = 0) {
  check_utf8(text, source, offset);
  // UTF-16 that lacks its mark, and UTF-32, can be valid UTF-8. Their high bytes give them away.
  const auto is_high_byte = [](unsigned char byte) { return byte < '\t'; };
  const size_t high_bytes = std::ranges::count_if(text, is_high_byte);
  check(high_bytes < 2 || 4 * high_bytes <= text.size(),
        "{} is neither UTF-8 nor UTF-16 with a byte-order mark (it may be UTF-32, or lack the "
        "mark): see byte {}",
        source, offset + (std::ranges::find_if(text, is_high_byte) - text.begin()));
}

}  // namespace

std::string read_text_file(const std::string& path, size_t most_bytes) {
  const std::string source = path == "-" ? "standard input" : path;
  std::string text = read_bytes(path, most_bytes);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    text = from_utf16(std::move(text), source);
  check_text(text, source);
  return text.erase(0, text.size() - without_mark(text).size());
}

std::optional<std::string> LineReader::read() {
  // No UTF-8 starts with either byte of UTF-16's mark.
  if (offset_ == 0 && !converted_ && std::ungetc(std::getchar(), stdin) >= 0xFE)
    converted_ = read_text_file("-");
  const size_t start = offset_;
  const auto next = [&]() -> int {
    const size_t at = offset_++;
    if (!converted_) return getchar_unlocked();
    return at < converted_->size() ? static_cast<uint8_t>((*converted_)[at]) : EOF;
  };
  std::string line;
  int c = 0;
  while ((c = next()) != EOF && c != '\n') {
    check(line.size() < kMostPromptBytes, "a message is larger than the limit of {} MiB",
          kMostPromptBytes >> 20);
    line += static_cast<char>(c);
  }
  check(std::ferror(stdin) == 0, "cannot read standard input");
  if (c == EOF && line.empty()) return std::nullopt;
  check_text(line, "standard input", start);
  if (line.ends_with('\r')) line.pop_back();
  return std::string(without_mark(line));
}

TextArguments::TextArguments(Arguments& arguments, std::string_view noun)
    : arguments(arguments), noun(noun) {
  arguments.add("-p,--prompt", &text, fmt::format("The {}, or with -f its start", noun));
  arguments.add("-f,--file", &file,
                fmt::format("A file that holds the {}; -: standard input", noun));
}

std::string TextArguments::read(size_t most_bytes) {
  if (!arguments.given(&text) && !arguments.given(&file)) {
    throw UsageError(fmt::format("give the {} with -p or -f; -f - reads standard input", noun));
  }
  check_utf8(text, "--prompt");
  if (!arguments.given(&file)) return text;
  return (text.empty() ? "" : text + "\n\n") + read_text_file(file, most_bytes);
}

void TextArguments::warn_of_unread_input() const {
  constexpr int kWaitMilliseconds = 50;
  std::error_code no_file;
  if (isatty(STDIN_FILENO) != 0 || std::filesystem::equivalent(file, "/dev/stdin", no_file)) return;
  pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  int unread = 0;
  if (poll(&input, 1, kWaitMilliseconds) > 0 && ioctl(STDIN_FILENO, FIONREAD, &unread) == 0 &&
      unread > 0) {
    warn("standard input holds text that was not read; -f - adds it to the {}", noun);
  }
}

}  // namespace packdot::cli
