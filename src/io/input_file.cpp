#include "io/input_file.h"

#include <algorithm>

#include "core/names.h"
#include "io/inputs.h"

namespace packdot {
namespace {

constexpr size_t kTellingBytes = 256;

}  // namespace

bool is_present(const std::filesystem::path& path) {
  std::error_code unreadable;
  return exists(symlink_status(path, unreadable));
}

void check_download(std::string_view contents, std::string_view name) {
  std::string start = lower_case(contents.substr(0, kTellingBytes));
  check(!start.empty(), "{} is empty", name);
  start.erase(0, start.find_first_not_of(" \t\r\n\xEF\xBB\xBF"));
  check(!start.starts_with("version https://git-lfs"),
        "{} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`", name);
  check(
      !start.starts_with("<!doctype") && !start.starts_with("<html") && !start.starts_with("<?xml"),
      "{} is an HTML or XML page, which a failed download left in place of the file", name);
}

FileRange open_input(const std::filesystem::path& path) {
  FileRange file(path, hold_inputs({path}));
  check_download(as_text(file.slice(0, kTellingBytes).read().bytes), path.string());
  return file;
}

int64_t element_count(std::span<const int64_t> shape) {
  constexpr int64_t kMostElements = int64_t{1} << 48;
  int64_t bound = 1;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    check(extent >= 0 && extent <= kMostElements / bound, "its shape overflows");
    bound *= std::max<int64_t>(extent, 1);
    count *= extent;
  }
  return count;
}

std::optional<Format> known_format(std::string_view type) {
  const auto formats = all_formats();
  const auto found = std::ranges::find(formats, type, &FormatInfo::name);
  return found == formats.end() ? std::nullopt : std::optional(found->format);
}

PackedMatrix StoredTensor::matrix() const {
  check(format.has_value(), "tensor {} has the unsupported type {}", name, upper_case(type));
  const auto [bytes, owner] = data.read();
  return {.format = *format,
          .rows = row_count(shape),
          .cols = row_length(shape),
          .data = bytes,
          .owner = owner};
}

CheckpointTensor StoredTensor::lazy() const {
  return {name, shape, type, data.size(), [tensor = *this] { return tensor.matrix(); }};
}

}  // namespace packdot
