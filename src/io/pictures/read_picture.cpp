// From what a picture's file stores to what a viewer shows.
#include <lcms2.h>
#include <libexif/exif-data.h>

#include <algorithm>
#include <memory>

#include "io/input_file.h"
#include "io/pictures/stored_picture.h"

namespace packdot {
namespace {

/// Returns false if it has no profile that suits its pixels. Viewers then take them for sRGB.
bool convert_by_profile(StoredPicture& picture) {
  using Profile = std::unique_ptr<void, decltype(&cmsCloseProfile)>;
  if (picture.profile.empty()) return false;
  const Profile own(cmsOpenProfileFromMem(picture.profile.data(), picture.profile.size()),
                    cmsCloseProfile);
  if (!own) return false;
  const Profile srgb(cmsCreate_sRGBProfile(), cmsCloseProfile);
  const cmsUInt32Number layout = picture.inks ? TYPE_CMYK_8_REV
                                 : cmsGetColorSpace(own.get()) == cmsSigGrayData
                                     ? TYPE_GRAY_8 | EXTRA_SH(3)
                                     : TYPE_RGBA_8;
  const std::unique_ptr<void, decltype(&cmsDeleteTransform)> transform(
      cmsCreateTransform(own.get(), layout, srgb.get(), TYPE_RGBA_8, INTENT_PERCEPTUAL, 0),
      cmsDeleteTransform);
  if (!transform) return false;
  cmsDoTransform(transform.get(), picture.pixels.data(), picture.pixels.data(),
                 picture.pixels.size() / 4);
  return true;
}

void convert_to_srgb(StoredPicture& picture) {
  const bool converted = convert_by_profile(picture);
  if (!picture.inks) return;
  for (size_t i = 0; i < picture.pixels.size(); i += 4) {
    const int key = std::exchange(picture.pixels[i + 3], 255);
    for (size_t c = i; c < i + 3 && !converted; ++c)
      picture.pixels[c] = static_cast<uint8_t>((picture.pixels[c] * key + 127) / 255);
  }
}

/// 1 is upright.
int orientation_of(const std::vector<uint8_t>& exif) {
  if (exif.empty()) return 1;
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(exif.data(), exif.size()), exif_data_unref);
  if (!data) throw std::bad_alloc();
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
}

Picture upright(Picture stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const bool transposed = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Picture shown = {transposed ? PictureSize{stored.height, stored.width} : PictureSize(stored),
                   std::vector<uint8_t>(stored.rgb.size())};
  for (int64_t row = 0; row < stored.height; ++row) {
    for (int64_t col = 0; col < stored.width; ++col) {
      const int64_t down = from_bottom ? stored.height - 1 - row : row;
      const int64_t across = from_right ? stored.width - 1 - col : col;
      const int64_t to = transposed ? across * shown.width + down : down * shown.width + across;
      std::copy_n(&stored.rgb[3 * (row * stored.width + col)], 3, &shown.rgb[3 * to]);
    }
  }
  return shown;
}

StoredPicture decode_stored(std::span<const std::byte> file) {
  const std::string_view start = as_text(file).substr(0, 12);
  if (start.starts_with("\x89PNG")) return decode_png(file);
  if (start.starts_with("\xFF\xD8\xFF")) return decode_jpeg(file);
  // Phones and browsers save these, at times under the name of a JPEG file.
  const char* const kind = start.ends_with("WEBP")           ? "WebP, not"
                           : start.find("ftyp") == size_t{4} ? "HEIC or AVIF, not"
                                                             : "not";
  fail("the picture is {} PNG or JPEG", kind);
}

}  // namespace

Picture decode_picture(std::span<const std::byte> file) {
  StoredPicture stored = decode_stored(file);
  convert_to_srgb(stored);
  return upright(on_white(stored.pixels, stored), orientation_of(stored.exif));
}

Picture read_picture(const std::filesystem::path& path) {
  const FileBytes file = open_input(path).read();
  return about(path.string(), [&] { return decode_picture(file.bytes); });
}

}  // namespace packdot
