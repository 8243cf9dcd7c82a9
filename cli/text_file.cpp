#include "text_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <optional>
#include <string_view>
#include <system_error>

#include "core/check.h"
#include "io/input_file.h"
#include "text/unicode.h"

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

/// If the text is UTF-16, which of a unit's bytes is the high one. With no mark, it goes by the
/// alphabets from Latin to Arabic, whose high bytes are control characters that no text is full of.
std::optional<size_t> high_byte_of_utf16(std::string_view bytes) {
  if (bytes.starts_with("\xFE\xFF")) return 0;
  if (bytes.starts_with("\xFF\xFE")) return 1;
  const size_t sample = std::min<size_t>(bytes.size(), 4096);
  std::array<size_t, 2> controls{};
  for (size_t at = 0; at < sample; ++at) controls[at % 2] += static_cast<uint8_t>(bytes[at]) < '\t';
  const size_t high = controls[1] > controls[0] ? 1 : 0;
  const bool likely = 4 * controls[high] > sample && controls[high] > 4 * controls[1 - high];
  return likely && sample >= 4 ? std::optional(high) : std::nullopt;
}

std::string from_utf16(std::string_view bytes, size_t high, const std::string& path) {
  check(bytes.size() % 2 == 0, "{} is not valid UTF-16: its length is odd", path);
  const auto unit = [&](size_t at) {
    return static_cast<uint8_t>(bytes[at + high]) << 8 | static_cast<uint8_t>(bytes[at + 1 - high]);
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    int code = unit(at);
    if ((code & 0xFC00) == 0xD800 && at + 2 < bytes.size() && (unit(at + 2) & 0xFC00) == 0xDC00) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10) + (unit(at) & 0x3FF);
    }
    const bool lone_surrogate = code >= 0xD800 && code < 0xE000;
    check(!lone_surrogate, "{} is not valid UTF-16: see byte {}", path, at);
    append_utf8(text, code);
  }
  return text;
}

void drop_mark(std::string& text) { text.erase(0, text.size() - without_mark(text).size()); }

}  // namespace

std::string read_text_file(const std::string& path, size_t most_bytes) {
  std::string text = read_bytes(path, most_bytes);
  check(!text.starts_with(std::string_view("\xFF\xFE\0\0", 4)) &&
            !text.starts_with(std::string_view("\0\0\xFE\xFF", 4)),
        "{} is UTF-32; save it as UTF-8 or UTF-16", path);
  if (const auto high = high_byte_of_utf16(text)) text = from_utf16(text, *high, path);
  drop_mark(text);
  return text;
}

void expect_utf8(std::string& start, const std::string& source) {
  check(!high_byte_of_utf16(start), "{} is UTF-16; give it as UTF-8", source);
  drop_mark(start);
}

}  // namespace packdot::cli
