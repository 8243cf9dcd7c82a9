#include "text_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <string_view>
#include <system_error>

#include "core/check.h"
#include "text/unicode.h"

namespace packdot::cli {
namespace {

constexpr size_t kMostBytes = size_t{1} << 30;

std::string read_bytes(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> opened(
      path == "-" ? nullptr : std::fopen(path.c_str(), "rb"), &std::fclose);
  FILE* file = path == "-" ? stdin : opened.get();
  std::string bytes;
  std::array<char, 1 << 16> buffer{};
  while (file != nullptr && std::feof(file) == 0 && std::ferror(file) == 0) {
    const size_t count = std::fread(buffer.data(), 1, buffer.size(), file);
    check(count <= kMostBytes - bytes.size(), "{} is larger than 1 GiB", path);
    bytes.append(buffer.data(), count);
  }
  const int code = errno;
  check(file != nullptr && std::ferror(file) == 0, "cannot read {}: {}", path,
        std::generic_category().message(code));
  return bytes;
}

/// `bytes` start with the mark, which gives their order.
std::string from_utf16(std::string_view bytes, const std::string& path) {
  check(bytes.size() % 2 == 0, "{} is not valid UTF-16: its length is odd", path);
  const size_t high = bytes[0] == '\xFE' ? 0 : 1;
  const auto unit = [&](size_t at) {
    return static_cast<uint8_t>(bytes[at + high]) << 8 | static_cast<uint8_t>(bytes[at + 1 - high]);
  };
  std::string text;
  for (size_t at = 2; at < bytes.size(); at += 2) {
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

}  // namespace

std::string read_text_file(const std::string& path) {
  std::string bytes = read_bytes(path);
  check(!bytes.starts_with(std::string_view("\xFF\xFE\0\0", 4)),
        "{} is UTF-32; save it as UTF-8 or UTF-16", path);
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF"))
    return from_utf16(bytes, path);
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  return bytes;
}

}  // namespace packdot::cli
