#pragma once

#include "packdot/picture.h"

namespace packdot {

/// A picture as its file has it.
struct StoredPicture : PictureSize {
  /// Four bytes each: red, green, blue and opacity; or the four inks, where 255 is no ink.
  std::vector<uint8_t> pixels;
  bool inks = false;
  std::vector<uint8_t> profile;  ///< ICC
  std::vector<uint8_t> exif;     ///< a JPEG's APP1 segment, with its header
};

inline constexpr std::string_view kExifHeader = {"Exif\0\0", 6};

StoredPicture decode_png(std::span<const std::byte> file);
StoredPicture decode_jpeg(std::span<const std::byte> file);

}  // namespace packdot
