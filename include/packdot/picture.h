#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"

namespace packdot {

/// Of a file that is read: as many as 8192×8192.
inline constexpr int64_t kMostPicturePixels = 1 << 26;

struct PictureSize {
  int width = 1024;
  int height = 1024;

  bool operator==(const PictureSize&) const = default;
};

struct Picture : PictureSize {
  std::vector<uint8_t> rgb;  ///< [height, width, 3]
};

/// From the form "1024x768".
PACKDOT_API std::optional<PictureSize> parse_picture_size(std::string_view text);

/// From [height, width, 4], where the last is the opacity. White shows through.
PACKDOT_API Picture on_white(std::span<const uint8_t> rgba, PictureSize size);
/// With Lanczos' filter, and the very values that Pillow gives.
PACKDOT_API Picture resize(const Picture& picture, PictureSize size);
PACKDOT_API Picture crop_middle(const Picture& picture, PictureSize size);

// The rest is in packdot_png, the only target that needs the libraries of picture files.

/// A PNG or JPEG file as a viewer shows it: upright, in sRGB, and on white.
PACKDOT_API Picture read_picture(const std::filesystem::path& path);
PACKDOT_API Picture decode_picture(std::span<const std::byte> file);

/// A text chunk of a PNG file.
struct PngText {
  std::string keyword;  ///< 1 to 79 printable ASCII characters
  std::string text;     ///< U+FFFD takes the place of NUL and of what is not UTF-8
};

/// Writes the file whole or not at all.
PACKDOT_API void write_png(const std::filesystem::path& path, const Picture& picture,
                           std::span<const PngText> texts = {});
PACKDOT_API std::vector<std::byte> encode_png(const Picture& picture,
                                              std::span<const PngText> texts = {});

}  // namespace packdot
