#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "packdot/export.h"

namespace packdot {

struct PictureSize {
  int width = 1024;
  int height = 1024;
};

struct Picture : PictureSize {
  std::vector<uint8_t> rgb;  ///< [height, width, 3]
};

/// A text chunk of a PNG file.
struct PngText {
  std::string keyword;  ///< 1 to 79 printable ASCII characters
  std::string text;     ///< U+FFFD takes the place of NUL and of what is not UTF-8
};

/// Writes the file whole or not at all. It is in packdot_png, the only target that needs libpng.
PACKDOT_API void write_png(const std::filesystem::path& path, const Picture& picture,
                           std::span<const PngText> texts = {});

}  // namespace packdot
