#pragma once

#include <string_view>

#include "core/check.h"
#include "packdot/picture.h"

namespace packdot {

/// Refuses a picture whose bytes do not match its size.
inline void check_picture(std::string_view caller, const Picture& picture) {
  check(picture.width > 0 && picture.height > 0 &&
            picture.rgb.size() == uint64_t{3} * picture.width * picture.height,
        "{}: {} bytes are not a picture of {}x{}", caller, picture.rgb.size(), picture.width,
        picture.height);
}

inline void check_pixel_count(int64_t width, int64_t height) {
  check(width > 0 && height > 0 && width * height <= kMostPicturePixels,
        "a picture may have as many pixels as 8192x8192, not {}x{}", width, height);
}

}  // namespace packdot
